"""Flags from the fields of a dataclass such as `Options` or `Settings`. Imports no torch."""

import argparse
import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any


def path_argument(text: str) -> str:
    """An unset shell variable must not pass for a flag that was left out."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def file_argument(text: str) -> str:
    if path_argument(text).endswith(("/", os.sep)):  # pathlib would drop the slash.
        raise argparse.ArgumentTypeError(f"{text} is a folder, but a file is needed")
    return text


def given(arguments: argparse.Namespace, owner: type) -> dict[str, Any]:
    """The values of the flags that the user gave, among those made from `owner`'s fields."""
    return {name: value for name, value in vars(arguments).items() if name in field_names(owner)}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def spelt(values: Mapping[str, Any]) -> str:
    """The flags that give `values`, as a user would type them in a shell."""
    words = []
    for name, value in values.items():
        words.append(flag(f"no_{name}" if value is False else name))
        if not isinstance(value, bool):
            words += map(str, value if isinstance(value, list) else [value])
    return shlex.join(words)


def field_names(owner: type) -> list[str]:
    return [spec.name for spec in fields(owner)]


def add_fields(group: Any, owner: type, names: Collection[str]) -> None:
    for spec in fields(owner):
        if spec.name not in names:
            continue
        about = spec.metadata
        keywords = {key: about[key] for key in ("choices", "nargs", "metavar") if key in about}
        text = about["help"]
        if about["type"] is bool:
            plain = spec.default is False
            keywords["action"] = "store_true" if plain else argparse.BooleanOptionalAction
            text += " (default: yes)" if spec.default else ""
        else:
            paths = {"FILE": file_argument, "DIR": path_argument}
            keywords["type"] = paths.get(about.get("metavar", ""), about["type"])
            if "nargs" in about and about["type"] is str:
                keywords["action"] = "extend"  # One refusal may offer a flag several times.
            keywords.setdefault("metavar", {int: "N", float: "X"}.get(about["type"]))
            text += "" if spec.default is None else f" (default: {spec.default})"
        group.add_argument(
            flag(spec.name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **keywords
        )

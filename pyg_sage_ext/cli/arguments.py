"""The command's arguments. Flags come from the fields of `Options` and `Settings`, so their names
and defaults are those of `read_graph` and `fit`. Imports no torch."""

import argparse
import os
import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any, NoReturn

from pyg_sage_ext import __version__
from pyg_sage_ext.io.datasets import DATASETS
from pyg_sage_ext.io.options import NEEDS, Options
from pyg_sage_ext.train.settings import Settings

_GRAPH = "--edges edges.csv --features features.json"
_EXAMPLES = {
    "train": [
        "train                                  # a built-in graph, with no download",
        "train --dataset Cora --variant maxpool",
        f"train {_GRAPH} --labels labels.csv --out model.sage",
    ],
    "predict": [f"predict model.sage {_GRAPH} --out predictions.csv"],
    "embed": [f"embed model.sage {_GRAPH} --out embeddings.npy"],
    "info": ["info model.sage"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pyg-sage: error: {message}. See {self.prog} --help.\n")


def _path(text: str) -> str:
    """An unset shell variable must not pass for a flag that was left out."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _file(text: str) -> str:
    if _path(text).endswith(("/", os.sep)):  # pathlib would drop the slash.
        raise argparse.ArgumentTypeError(f"{text} is a folder, but a file is needed")
    return text


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="pyg-sage",
        description="Train GraphSAGE on a graph, then classify or embed its nodes, old or new.",
        **_style([line for lines in _EXAMPLES.values() for line in lines]),
    )
    root.add_argument("--version", action="version", version=f"pyg-sage {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, usage: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=text,
            description=f"{text[0].upper()}{text[1:]}.",
            prog=f"pyg-sage {name}",
            usage=f"pyg-sage {name} {usage}",
            **_style(_EXAMPLES[name]),
        )
        if name != "train":
            added.add_argument(
                "model", type=_file, metavar="MODEL", help="a file that train --out wrote"
            )
        return added

    graph = "--edges FILE [--features FILE]"
    train = command(
        "train",
        "train a model, and score it beside simple baselines",
        f"[{graph} --labels FILE | --dataset NAME] [--out FILE] [options]",
    )
    results = train.add_argument_group("results")
    results.add_argument("--out", type=_file, metavar="FILE", help="save the model here")
    results.add_argument(
        "--plot",
        type=_file,
        metavar="FILE",
        help="draw learning curves and embeddings (.png, .svg or .pdf)",
    )
    results.add_argument("--json", action="store_true", help="print the report as one JSON object")
    _add_graph(train, leave_out=())
    _add_fields(train.add_argument_group("training"), Settings, _names(Settings))

    for name, text, formats in (
        ("predict", "write each node's label and its probability", ".csv, .tsv or .parquet"),
        ("embed", "write each node's embedding", ".npy (with .ids.txt), .csv, .tsv or .parquet"),
    ):
        use = command(name, text, f"MODEL {graph} [--nodes FILE] [--out FILE] [options]")
        results = use.add_argument_group("results")
        results.add_argument(
            "--out", type=_file, metavar="FILE", help=f"{formats} (default: CSV on stdout)"
        )
        results.add_argument(
            "--nodes",
            type=_file,
            metavar="FILE",
            help="only these ids, one on each line (default: all)",
        )
        _add_fields(results, Settings, ("device", "scratch"))
        _add_graph(use, leave_out=("labels", *NEEDS["labels"]))

    info = command("info", "show what a model was trained on, and how it scored", "MODEL [--json]")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    return root


def given(arguments: argparse.Namespace, owner: type) -> dict[str, Any]:
    """The values of the flags that the user gave, among those made from `owner`'s fields."""
    return {name: value for name, value in vars(arguments).items() if name in _names(owner)}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(message: str) -> str:
    """`message` with the keywords that it quotes, such as `header=False`, spelt as flags."""

    def spelt(match: re.Match[str]) -> str:
        if match[1] not in (*_names(Options), *_names(Settings)):
            return match[0]
        return flag(f"no_{match[1]}" if match[2] == "False" else match[1])

    return re.sub(r"`(\w+)(?:=(True|False))?`", spelt, message)


def checked_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The training flags as `fit`'s keywords, refused now if `fit` would refuse them."""
    keywords = given(arguments, Settings)
    try:
        Settings(**keywords)
    except ValueError as error:
        names = "|".join(name for name in _names(Settings) if "_" in name or name in keywords)
        raise ValueError(re.sub(rf"\b({names})\b", r"`\1`", str(error))) from error
    return keywords


def _names(owner: type) -> list[str]:
    return [spec.name for spec in fields(owner)]


def _style(examples: list[str]) -> dict[str, Any]:
    return {
        "epilog": "examples:\n" + "\n".join(f"  pyg-sage {line}" for line in examples),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,  # Or a new flag could change what an old script means.
    }


def _add_graph(command: argparse.ArgumentParser, leave_out: Collection[str]) -> None:
    names = [name for name in _names(Options) if name not in leave_out]
    columns = [name for name in names if "_column" in name]
    files = command.add_argument_group(
        "a graph in your files", "CSV, TSV, whitespace, Parquet, JSON or .npy; text may be gzipped."
    )
    _add_fields(files, Options, [name for name in names if name not in columns])
    group = command.add_argument_group(
        "columns", "By name, or by number from 1. Needed only where the default does not fit."
    )
    _add_fields(group, Options, columns)
    other = command.add_argument_group("or another graph")
    other.add_argument(
        "--dataset",
        type=_path,
        metavar="NAME",
        help=f"{', '.join(DATASETS)}; PyG downloads all but the first",
    )
    other.add_argument("--root", metavar="DIR", help="where PyG keeps data sets (default: data)")
    other.add_argument(
        "--graphsage-prefix",
        type=_path,
        metavar="P",
        help="the paper's file format: P-G.json, P-feats.npy, ...",
    )


def _add_fields(group: Any, owner: type, names: Collection[str]) -> None:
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
            paths = {"FILE": _file, "DIR": _path}
            keywords["type"] = paths.get(about.get("metavar", ""), about["type"])
            keywords.setdefault("metavar", {int: "N", float: "X"}.get(about["type"]))
            text += "" if spec.default is None else f" (default: {spec.default})"
        group.add_argument(
            flag(spec.name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **keywords
        )

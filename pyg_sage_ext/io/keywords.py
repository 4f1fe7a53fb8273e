"""The fields of `Options` or `Settings` as a function's documented keywords. Imports no torch."""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def keywords_of(owner: type) -> Callable[[Function], Function]:
    """Show the fields of `owner` in place of a function's ``**options``, in help() and editors."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        named = {each.name for each in own}
        added = [each for k, each in inspect.signature(owner).parameters.items() if k not in named]
        function.__signature__ = signature.replace(parameters=own + added)
        entries = [
            textwrap.fill(f"{name}: {text}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, text in meanings(owner).items()
            if name not in named
        ]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "\nKeyword Args:", *entries])
        return function

    return decorate


def meanings(owner: type) -> dict[str, str]:
    """The help of each field, with its choices and its default."""
    texts = {}
    for spec in fields(owner):
        text, choices = spec.metadata["help"], spec.metadata.get("choices")
        text += f"; one of {', '.join(map(repr, choices))}" if choices else ""
        texts[spec.name] = text + ("" if spec.default is None else f" (default: {spec.default!r})")
    return texts

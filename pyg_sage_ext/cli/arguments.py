"""The command's arguments. Flags come from the fields of `Options` and `Settings`, so their names
and defaults are those of `read_graph` and `fit`. Imports no torch."""

import argparse
import re
from typing import Any, NoReturn

from pyg_sage_ext import __version__
from pyg_sage_ext.cli.flags import add_fields, field_names, file_argument, flag, given, spelt
from pyg_sage_ext.cli.sources import add_graph_flags
from pyg_sage_ext.io.messages import respelt
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.train.settings import Settings

_GRAPH = "--edges edges.csv --features features.json"
_EXAMPLES = {
    "train": [
        "train                                  # a built-in graph, with no download",
        "train --dataset Cora --variant maxpool",
        f"train {_GRAPH} --labels labels.csv --out model.sage",
        "train --edges edges.csv --features nodes.csv --labels nodes.csv --label-column price "
        "--task regression",
        "train --task link --edges ratings.csv --source-type user --target-type movie",
    ],
    "predict": [f"predict model.sage {_GRAPH} --out predictions.csv"],
    "embed": [f"embed model.sage {_GRAPH} --out embeddings.npy"],
    "recommend": ["recommend model.sage --edges ratings.csv --top 20 --out best.csv"],
    "info": ["info model.sage"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pyg-sage: error: {message}. See {self.prog} --help.\n")


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="pyg-sage",
        description="Train GraphSAGE on a graph, then predict, embed or recommend for its nodes.",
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
                "model", type=file_argument, metavar="MODEL", help="a file that train --out wrote"
            )
        return added

    graph = "--edges FILE [--features FILE]"
    train = command(
        "train",
        "train a model, and score it beside simple baselines",
        f"[{graph} --labels FILE | --dataset NAME] [--out FILE] [options]",
    )
    results = train.add_argument_group("results")
    results.add_argument("--out", type=file_argument, metavar="FILE", help="save the model here")
    results.add_argument(
        "--plot",
        type=file_argument,
        metavar="FILE",
        help="draw learning curves and the result (.png, .svg or .pdf)",
    )
    results.add_argument("--json", action="store_true", help="print the report as one JSON object")
    add_graph_flags(train, labels=True)
    add_fields(train.add_argument_group("training"), Settings, field_names(Settings))

    for name, text, formats in (
        ("predict", "write each node's predicted label or value", ".csv, .tsv or .parquet"),
        ("embed", "write each node's embedding", ".npy (with .ids.txt), .csv, .tsv or .parquet"),
        ("recommend", "write each node's best new links", ".csv, .tsv or .parquet"),
    ):
        use = command(name, text, f"MODEL {graph} [--nodes FILE] [--out FILE] [options]")
        results = use.add_argument_group("results")
        results.add_argument(
            "--out", type=file_argument, metavar="FILE", help=f"{formats} (default: CSV on stdout)"
        )
        results.add_argument(
            "--nodes",
            type=file_argument,
            metavar="FILE",
            help="only these ids, one on each line (default: all)",
        )
        if name != "recommend":
            results.add_argument(
                "--at", metavar="DATE", help="as of this date or number (default: the latest row)"
            )
        if name == "predict":
            results.add_argument(
                "--probabilities", action="store_true", help="add a column p_CLASS for each class"
            )
            results.add_argument(
                "--pairs",
                type=file_argument,
                metavar="FILE",
                help="with a model for links or edges, the sources and targets to predict",
            )
        elif name == "recommend":
            results.add_argument(
                "--top", type=int, default=10, metavar="K", help="links per node (default: 10)"
            )
            results.add_argument(
                "--candidates",
                type=file_argument,
                metavar="FILE",
                help="offer only these targets, one on each line (default: all)",
            )
        else:
            results.add_argument(
                "--node-type", metavar="TYPE", help="of several, which (default: the predicted one)"
            )
        add_fields(results, Settings, ("device", "scratch", "shard_features"))
        add_graph_flags(use, labels=False)

    info = command("info", "show what a model was trained on, and how it scored", "MODEL [--json]")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    return root


def with_flags(message: str) -> str:
    """`message` with the keywords that it quotes, such as `header=False`, spelt as flags."""

    known = {*field_names(Options), *field_names(Settings)}
    message = respelt(message, lambda values: spelt(values) if set(values) <= known else None)
    return re.sub(r"`(\w+)`", lambda name: flag(name[1]) if name[1] in known else name[0], message)


def checked_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The training flags as `fit`'s keywords, refused now if `fit` would refuse them."""
    keywords = given(arguments, Settings)
    try:
        Settings(**keywords)
    except ValueError as error:
        names = "|".join(name for name in field_names(Settings) if "_" in name or name in keywords)
        raise ValueError(re.sub(rf"\b({names})\b", r"`\1`", str(error))) from error
    return keywords


def _style(examples: list[str]) -> dict[str, Any]:
    return {
        "epilog": "examples:\n" + "\n".join(f"  pyg-sage {line}" for line in examples),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,  # Or a new flag could change what an old script means.
    }

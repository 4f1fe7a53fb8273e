"""The graph that the flags name: the user's files, a data set, or the paper's file format."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyg_sage_ext.cli.console import say
from pyg_sage_ext.cli.flags import add_fields, field_names, flag, given, path_argument, spelt
from pyg_sage_ext.io.datasets import DATASETS, GENERATED, load_dataset
from pyg_sage_ext.io.description import describe
from pyg_sage_ext.io.options import COLUMNS, NEEDS, SHARED, Options

if TYPE_CHECKING:
    from pyg_sage_ext.graph.examples import Examples
    from pyg_sage_ext.graph.graph import Graph


def add_graph_flags(command: ArgumentParser, *, labels: bool) -> None:
    """The flags that name a graph: one for each field of `Options`, and the other sources."""
    leave_out = () if labels else ("labels", *NEEDS["labels"])
    names = [name for name in field_names(Options) if name not in (*leave_out, *SHARED)]
    columns = [name for name in names if name in COLUMNS]
    files = command.add_argument_group(
        "a graph in your files", "CSV, TSV, whitespace, Parquet, JSON or .npy; text may be gzipped."
    )
    add_fields(files, Options, [name for name in names if name not in columns])
    group = command.add_argument_group(
        "columns",
        "By name, or by number: 1 is the first and -1 the last. Needed only where the "
        "default does not fit.",
    )
    add_fields(group, Options, columns)
    other = command.add_argument_group("or another graph")
    other.add_argument(
        "--dataset",
        type=path_argument,
        metavar="NAME",
        help=f"{', '.join(DATASETS)}; PyG downloads all but the first",
    )
    other.add_argument("--root", metavar="DIR", help="where PyG keeps data sets (default: data)")
    other.add_argument(
        "--graphsage-prefix",
        type=path_argument,
        metavar="P",
        help="the paper's file format: P-G.json, P-feats.npy, ...",
    )
    other.add_argument(
        "--link-ends",
        choices=("positions", "ids"),
        help="what the links of P-G.json hold: NetworkX 1 wrote positions, later versions ids",
    )


@dataclass
class Source:
    """Making one checks the flags, without waiting for torch."""

    arguments: Namespace

    def __post_init__(self) -> None:
        arguments = self.arguments
        self.options = given(arguments, Options)
        self.shared = {name: self.options.pop(name) for name in SHARED if name in self.options}
        named = [flag(name) for name in ("dataset", "graphsage_prefix") if getattr(arguments, name)]
        named += [flag(name) for name in self.options][:1]
        if len(named) > 1:
            raise ValueError(f"{named[0]} cannot go with {named[1]}. Give one graph.")
        if self.options and not {"edges", "graph"} & set(self.options):
            raise ValueError(f"{named[0]} needs --edges.")
        if arguments.root and not arguments.dataset:
            raise ValueError("--root needs --dataset.")
        if arguments.link_ends and not arguments.graphsage_prefix:
            raise ValueError("--link-ends needs --graphsage-prefix.")
        if not named and arguments.command != "train":
            raise ValueError("Give the graph: --edges, --graph, --dataset or --graphsage-prefix.")
        Options(**self.options, **self.shared)

    def files(self) -> list[Path]:
        """Those that no output may replace."""
        if prefix := self.arguments.graphsage_prefix:
            from pyg_sage_ext.io.graphsage import graphsage_files

            return graphsage_files(prefix)
        files = describe(Options(**self.options)).files() if self.options else []
        files += [self.options["graph"]] if "graph" in self.options else []
        return [Path(file).expanduser() for file in files]

    def load(
        self, remembered: dict[str, Any] | None = None, vocabulary: Any = None
    ) -> "tuple[Graph, Examples | None]":
        """Files are read with the options that a model has `remembered`, unless a flag says
        otherwise. `vocabulary` is that model's features."""
        from pyg_sage_ext.cli.report import graph_lines
        from pyg_sage_ext.graph.pyg import examples_of, from_pyg

        if self.options:
            graph, examples = self._read_files(remembered, vocabulary)
        else:
            data = self._published(remembered or {})
            graph = from_pyg(data, self.shared.get("split_by"))
            examples = examples_of(data, graph)
        say("\n".join(graph_lines(graph, examples)))
        return graph, examples

    def list_options(self, remembered: dict[str, Any]) -> Options:
        """How to read a list of nodes or pairs. It may be a result of ours, so the encoding of a
        model's files does not hold for it."""
        given = {k: v for k, v in self.options.items() if k in ("delimiter", "encoding", "header")}
        return replace(Options(delimiter=remembered.get("delimiter")), **given)

    def _published(self, remembered: dict[str, Any]) -> Any:
        arguments = self.arguments
        if arguments.graphsage_prefix:
            from pyg_sage_ext.io.graphsage import read_graphsage

            link_ends = arguments.link_ends or remembered.get("link_ends")
            return read_graphsage(arguments.graphsage_prefix, link_ends)
        if not arguments.dataset:
            say("No graph given, so this is the built-in one. Give yours with --edges.")
        return load_dataset(arguments.dataset or GENERATED, arguments.root or "data")

    def _read_files(
        self, remembered: dict[str, Any] | None, vocabulary: Any
    ) -> "tuple[Graph, Examples | None]":
        from pyg_sage_ext.io.read import read_tables

        if remembered is None:
            return read_tables(Options(**self.options, **self.shared))
        options = Options.replay(remembered, self.options)
        recalled = {k: v for k, v in options.record().items() if k not in self.options}
        recalled.pop("weighted", None)  # Every model has one, and the summary shows it.
        if recalled:
            say(f"Reading as in training, with {spelt(recalled)}.")
        return read_tables(options, vocabulary, remembered)

"""The graph that the flags name: the user's files, a data set, or the paper's file format."""

import warnings
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyg_sage_ext.cli.arguments import flag, given
from pyg_sage_ext.cli.console import say
from pyg_sage_ext.io.datasets import GENERATED, load_dataset
from pyg_sage_ext.io.options import Options

if TYPE_CHECKING:
    from torch_geometric.data import Data

    from pyg_sage_ext.data.schema import Schema


@dataclass
class Source:
    """Making one checks the flags, without waiting for torch."""

    arguments: Namespace

    def __post_init__(self) -> None:
        arguments = self.arguments
        self.options = given(arguments, Options)
        named = [flag(name) for name in ("dataset", "graphsage_prefix") if getattr(arguments, name)]
        named += [flag(name) for name in self.options][:1]
        if len(named) > 1:
            raise ValueError(f"{named[0]} cannot go with {named[1]}. Give one graph.")
        if self.options and "edges" not in self.options:
            raise ValueError(f"{named[0]} needs --edges.")
        if arguments.root and not arguments.dataset:
            raise ValueError("--root needs --dataset.")
        if not named and arguments.command != "train":
            raise ValueError("Give the graph: --edges, --dataset or --graphsage-prefix.")
        Options(**self.options)

    def files(self) -> list[Path]:
        """Those that no output may replace."""
        if prefix := self.arguments.graphsage_prefix:
            from pyg_sage_ext.io.graphsage import graphsage_files

            return graphsage_files(prefix)
        names = ("edges", "features", "labels", "feature_ids")
        return [Path(self.options[name]).expanduser() for name in names if name in self.options]

    def edge_columns(self) -> dict[str, str]:
        names = ("source_column", "target_column", "weight_column")
        return {name: self.options[name] for name in names if name in self.options}

    def doubt_edge_columns(self, in_training: dict[str, str]) -> None:
        """Other columns give other edges, or reversed ones, and nothing else would show it."""
        dropped = [f"{flag(k)} {v}" for k, v in in_training.items() if k not in self.options]
        if self.options and dropped:
            warnings.warn(
                f"the model was trained with {' '.join(dropped)}. Give that again if "
                f"{self.options['edges']} has the same columns.",
                stacklevel=1,
            )

    def read(self, schema: "Schema | None" = None) -> "Data":
        """Files are read as those of the model with `schema` were, unless a flag says otherwise."""
        from pyg_sage_ext.cli.report import graph_lines

        arguments = self.arguments
        if self.options:
            data = self._read_files(schema)
        elif arguments.graphsage_prefix:
            from pyg_sage_ext.io.graphsage import read_graphsage

            data = read_graphsage(arguments.graphsage_prefix)
        else:
            if not arguments.dataset:
                say("No graph given, so this is the built-in one. Give yours with --edges.")
            data = load_dataset(arguments.dataset or GENERATED, arguments.root or "data")
        say("\n".join(graph_lines(data)))
        return data

    def _read_files(self, schema: "Schema | None") -> "Data":
        from pyg_sage_ext.io.graph import read_files

        learnt: dict[str, Any] = {}
        if schema is not None:
            learnt = {"directed": bool(schema.directed)}
            learnt |= {} if "weight_column" in self.options else {"weighted": schema.weighted}
        vocabulary = schema.feature_names if schema else None
        return read_files(Options(**learnt | self.options), vocabulary)

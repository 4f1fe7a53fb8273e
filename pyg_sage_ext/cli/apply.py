"""A saved model applied to a graph. Results are written a run of nodes at a time."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.cli.console import rank, say
from pyg_sage_ext.cli.outputs import check_id_list, check_outputs
from pyg_sage_ext.cli.requests import request
from pyg_sage_ext.cli.sources import Source
from pyg_sage_ext.graph.graph import Graph, NodeTable
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.io import write
from pyg_sage_ext.io.atomic import naming
from pyg_sage_ext.io.lists import read_dated_nodes, read_edges
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.sources.matrix import scanning
from pyg_sage_ext.kernels.compiling import compiling_announced
from pyg_sage_ext.model.as_of import outputs_of
from pyg_sage_ext.model.history import Queries
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import View
from pyg_sage_ext.model.recommend import Recommender, linker_of
from pyg_sage_ext.model.trained import TrainedModel
from pyg_sage_ext.ops.blocks import NodeType, ends
from pyg_sage_ext.train.ranks import Ranks


class Job:
    """Making one checks the outputs and loads the model. Each public method is a command."""

    def __init__(
        self, arguments: Namespace, settings: dict[str, Any], source: Source, ranks: Ranks
    ) -> None:
        self.ranks = ranks
        self.arguments, self.source, self.scratch = arguments, source, settings.get("scratch")
        self.out = out = None if arguments.out == "-" else arguments.out
        if ranks.rank:  # It takes the first rank's steps, in order to do its share of them.
            self.out, out = os.devnull, None
        embeds = arguments.command == "embed"
        self.files = [] if out is None else write.result_files(out, embeddings=embeds)
        given = (
            arguments.model,
            arguments.nodes,
            *map(vars(arguments).get, ("pairs", "candidates")),
        )
        inputs = [Path(path).expanduser() for path in given if path]
        check_outputs(self.files, [*inputs, *source.files()], settings)
        check_id_list(self.files)
        self.trained = TrainedModel.load(arguments.model)
        self.network = self.trained._network.to(ranks.device)
        self.list_options = source.list_options(self.network.schema.read_options)

    def predict(self) -> None:
        arguments, timing = self.arguments, self.trained._timing(self.arguments.at)
        if arguments.pairs and not self.network.schema.pairs:
            if arguments.probabilities:
                raise ValueError("--pairs cannot go with --probabilities for links. Drop one.")
            return self.score_pairs()
        head = self.trained._node_head()
        self._read()
        if timing:
            examples, keys = request(
                arguments, self.graph, self.network, head.node_type, self.list_options
            )
            with self._writing(counted(len(keys), "row")):
                runs = self.trained._results_as_of(self.trained._prepared(self.graph), examples)
                return head.write(self.out, keys, runs, arguments.probabilities)
        nodes, ids = self._asked(head.node_type)
        with self._working(counted(len(ids), "node")) as (scorer, view):
            found = self.trained._results(scorer, view, nodes)
            head.write(self.out, ids, found, self.arguments.probabilities)

    def embed(self) -> None:
        kind = self.trained._node_type(self.arguments.node_type)
        self._read()
        if self.trained._timing(self.arguments.at):
            examples, keys = request(
                self.arguments, self.graph, self.network, kind, self.list_options
            )
            with self._writing(counted(len(keys), "row")):
                history, queries = (
                    self.trained._prepared(self.graph),
                    Queries.of(examples, self.network.schema),
                )
                rows = outputs_of(self.network, history, queries, embed=True)
                return write.write_embeddings(self.out, keys, rows)
        nodes, ids = self._asked(kind)
        if self.scratch is None and self.files and self.files[0].suffix:
            # Embeddings that are bound for a file need never be in memory.
            self.scratch = self.files[0].resolve().parent
        with self._working(counted(len(ids), "node")) as (scorer, view):
            scorer = replace(scorer, receives=not self.ranks.rank)
            found = view.finite(scorer(view, {kind: nodes}, embed=True))
            if scorer.receives:
                write.write_embeddings(self.out, ids, found[kind])

    def recommend(self) -> None:
        source, target = ends(linker_of(self.network).relation)
        self._read()
        nodes, _ = self._asked(source)
        recommender, listed = Recommender(self.network, self.graph), self.arguments.candidates
        offered = self._listed(listed, target, recommender.targets) if listed else None
        with self._working(counted(len(nodes), "node")) as (scorer, view):
            runs = recommender.best(scorer, view, nodes, self.arguments.top, offered)
            chunks = ((self._ids(source, run.sources), run.targets, run.scores) for run in runs)
            write.write_recommendations(self.out, chunks, recommender.targets.ids_at())

    def score_pairs(self) -> None:
        relation = linker_of(self.network).relation
        source, target = ends(relation)
        self._read()
        recommender = Recommender(self.network, self.graph)
        known = replace(self.graph, nodes=self.graph.nodes | {target: recommender.targets})
        column = self.graph.edges[relation].summary.get("time_column", "time")
        names = [column, "time"] if self.graph.has_times else []
        asked = read_edges(self.arguments.pairs, known, relation, self.list_options, names, [])
        pairs, time = asked.examples.nodes.T, asked.examples.time
        if time is not None:
            self._check_times(time)
        if source == target and (pairs[0] >= self.graph.num_nodes[source]).any():
            name = known.nodes[source].called(int(pairs[0].max()))
            raise ValueError(
                f"{name} is a source in {self.arguments.pairs}, but is not in the graph."
            )
        with self._working(counted(pairs.size(1), "pair")) as (scorer, view):
            runs = recommender.scores(scorer, view, pairs)
            chunks = (
                (self._ids(source, a), recommender.targets.ids_at(b), out) for (a, b), out in runs
            )
            write.write_scores(self.out, chunks)

    def _read(self) -> None:
        with scanning(self.ranks.shards is None):
            self.graph = self.ranks.once(lambda: _as_in_training(self.source, self.network.schema))
        with self._naming_files():
            self.graph = self.network.checked(self.graph)

    def _ids(self, kind: NodeType, nodes: Tensor | None = None) -> Sequence[Any]:
        return self.graph.nodes[kind].ids_at(nodes)

    def _asked(self, kind: NodeType) -> tuple[Tensor, Sequence[Any]]:
        """The positions and the ids of the nodes that --nodes lists, or of all."""
        if self.arguments.nodes is None:
            return torch.arange(self.graph.num_nodes[kind]), self._ids(kind)
        nodes = self._listed(self.arguments.nodes, kind, self.graph.nodes[kind])
        return nodes, self._ids(kind, nodes)

    def _listed(self, path: str, kind: NodeType, nodes: NodeTable) -> Tensor:
        """The column of ids may be named after their type."""
        return read_dated_nodes(path, kind, nodes, self.list_options, []).examples.nodes

    def _check_times(self, time: Tensor) -> None:
        """A link model reads the whole graph, which is right only for pairs that follow it."""
        self.graph.check_unit(time, self.arguments.pairs)
        if len(early := (time <= self.graph.latest_time).nonzero()):
            raise ValueError(
                f"{self.arguments.pairs}: pair {int(early[0]) + 1:,} is no later than the graph's "
                "latest row, and a link model reads the whole graph. To score as of an earlier "
                "time, give --until with a time before all the pairs. To score as of now, remove "
                "their column of times."
            )

    @contextmanager
    def _working(self, what: str) -> Iterator[tuple[Scorer, View]]:
        with self._writing(what):
            scorer = Scorer(self.network, self.scratch, peers=self.ranks)
            yield scorer, self.ranks.view(self.network, self.graph)

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        with naming(self.scratch), self._naming_files(), compiling_announced(not rank()):
            yield
        if self.files:
            say(f"Wrote {what} to {' and '.join(map(str, self.files))}.")

    @contextmanager
    def _naming_files(self) -> Iterator[None]:
        """Names the files in a mismatch, since a model sees only a graph."""
        try:
            yield
        except ValueError as error:
            graph = " and ".join(map(str, self.source.files())) or self.arguments.dataset
            raise ValueError(f"Cannot use {self.arguments.model} on {graph}. {error}") from error


def _as_in_training(source: Source, schema: Schema) -> Graph:
    """The graph of `source`, read as the model's training files were."""
    remembered: dict[str, Any] = {"directed": bool(schema.directed)}
    if None in schema.relations:
        remembered["weighted"] = schema.relations[None] is not None
    vocabularies = {
        kind: {name: how[0] for name, how in schema.node_columns(kind).items()}
        or node.feature_names
        for kind, node in schema.nodes.items()
    }
    return source.load(remembered | schema.read_options, vocabularies.get(None, vocabularies))[0]

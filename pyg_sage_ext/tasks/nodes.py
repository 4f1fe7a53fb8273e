"""What the tasks that learn a label for each node have in common."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.encoder import order_column
from pyg_sage_ext.graph.graph import AnyData, Graph, Store, store_of
from pyg_sage_ext.graph.labels import Labels, labelled_types
from pyg_sage_ext.graph.randomness import shuffled
from pyg_sage_ext.graph.split import Split, make_split, split_in_order
from pyg_sage_ext.io.write import Destination
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.probe import MAX_WEIGHTS, fit_probe, probe_outputs
from pyg_sage_ext.tasks.task import (
    ByType,
    Examples,
    Head,
    Outputs,
    Report,
    Share,
    Task,
    TaskSettings,
)

RowsOf = Callable[[Tensor], Tensor]  # from nodes to a row for each
Scores = dict[str, float | None]

_RUN_VALUES = 1 << 24
_RUN_WIDTH = 128


class NodeHead(Head):
    """Turns outputs, one for each of `names`, into predictions. With a `probe_width`, the network
    ends in embeddings of that width, and a linear probe on them gives the outputs."""

    probe: Tensor | None
    dtype = torch.float32  # of the results

    def __init__(self, node_type: NodeType, names: list[Any], probe_width: int = 0) -> None:
        super().__init__(node_type)
        self.names, self.probe_width = names, probe_width
        self.out_channels = None if probe_width else len(names)
        probe = torch.zeros(probe_width + 1, len(names)) if probe_width else None
        self.register_buffer("probe", probe)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"names": self.names, "probe_width": self.probe_width}

    def forward(self, out: Tensor) -> Tensor:
        return out if self.probe is None else probe_outputs(self.probe.to(out.device), out)

    def runs(self, nodes: Tensor, num_nodes: int) -> Sequence[Tensor]:
        """`nodes` in runs whose outputs take no more room than a layer's activations do."""
        return nodes.split(max(_RUN_VALUES, num_nodes * _RUN_WIDTH) // len(self.names) + 1)

    @abstractmethod
    def results(self, out: Tensor) -> Tensor:
        """What the user gets for some outputs, in the same shape."""

    @abstractmethod
    def prediction(self, ids: Sequence[Any], results: Tensor) -> Any:
        """What `TrainedModel.predict` returns."""

    @abstractmethod
    def write(
        self, path: Destination, ids: Sequence[Any], results: Iterable[Tensor], probabilities: bool
    ) -> None:
        """Writes runs of results as the command's table."""


class NodeTask(Task):
    """Trains on the graph that training may see, and scores on the whole one."""

    head: NodeHead
    fixed_shapes = True
    truth: Tensor  # each node's label, in the form that the loss reads
    constant_name: str  # of the baseline that ignores its input

    def __init__(self, data: AnyData, graph: Graph, settings: TaskSettings) -> None:
        super().__init__(data, graph, settings)
        if not (types := labelled_types(data, graph)):
            raise ValueError("The graph has no labels (y). Give some, or add `unsupervised`.")
        (self.node_type,) = types
        store = store_of(data, self.node_type)
        self.labels = self.read_labels(store, graph.num_nodes[self.node_type])
        self.split = split_of(data, self.node_type, self.labels.known(), settings)
        if len(self.split.train) == 0:
            raise ValueError(
                f"The training set is empty: none of the {int(self.labels.known().sum()):,} "
                "labelled nodes is in it. Check the labels and the split."
            )
        if settings.inductive:
            self.seen = self.train_graph = graph.without_nodes(self.node_type, self.split.held_out)
        self.probe_width = settings.hidden_channels if settings.unsupervised else 0

    @abstractmethod
    def read_labels(self, store: Store, num_nodes: int) -> Labels: ...

    @abstractmethod
    def label_loss(self, out: Tensor, truth: Tensor) -> Tensor:
        """The mean over rows of a loss."""

    @abstractmethod
    def constant(self) -> Tensor:
        """The one row of outputs that does best on the training nodes."""

    @abstractmethod
    def measure(self, guesses: Tensor, nodes: Tensor, **choices: float) -> Scores:
        """Every metric of the `guesses` for `nodes`, of which there is at least one."""

    def guesses(self, out: Tensor) -> Tensor:
        """As much of the results as `measure` needs."""
        return self.head.results(out)

    def choose(self, guesses: Tensor) -> dict[str, float]:
        """Attributes of the head that are chosen on the validation nodes, such as a threshold."""
        return {}

    def score(self, guesses: Tensor, nodes: Tensor) -> float | None:
        """The run's own metric on the validation nodes, which each epoch needs."""
        return self.measure(guesses, nodes, **self.choose(guesses))[self.metric.name]

    def seen_nodes(self, node_type: NodeType) -> Tensor:
        if self.settings.inductive and node_type == self.node_type:
            return (~self.split.held_out).nonzero().view(-1)
        return super().seen_nodes(node_type)

    def fingerprint(self) -> list[Tensor]:
        return [self.labels.y, self.split.train, self.split.val]

    def steps(self, batch_size: int) -> int:
        return math.ceil(len(self.split.train) / batch_size)

    def examples(
        self, topology: Topology, batch_size: int, key: int, share: Share
    ) -> Iterator[Examples]:
        # Equal steps: a last batch of a few seeds would get a whole step of Adam for its noise.
        for joined in shuffled(self.split.train, key).tensor_split(self.steps(batch_size)):
            seeds, weight = share(joined)
            yield Examples({self.node_type: seeds}, self.truth[seeds], weight, total=len(joined))

    def loss(self, out: ByType, truth: Tensor | None) -> Tensor:
        assert truth is not None
        return self.label_loss(out[self.node_type], truth)

    def validate(self, outputs: Outputs) -> tuple[float, float] | None:
        nodes = self.split.val
        if len(nodes) == 0:
            return None
        guesses, loss = self._guess(partial(self._outputs, outputs, self.graph), nodes)
        return self.score(guesses, nodes) or 0.0, loss

    def scores(self, outputs: Outputs) -> Report:
        probe = self._probe(outputs)
        if self.head.probe is not None:
            self.head.probe.copy_(probe)  # type: ignore[arg-type]
        report, choices = self._judge(self._model(outputs, probe))
        vars(self.head).update(choices)
        if self.settings.sampled_scores:
            exact = self._judge(self._model(partial(outputs, exact=True), probe))[0]
            report["exact_test"] = exact["test"]
        sizes = {part: len(getattr(self.split, part)) for part in ("train", "val", "test")}
        return report | {"nodes": sizes}

    def baselines(self, outputs: Outputs, untrained: Outputs | None) -> Report:
        """A constant, a linear model of a node's own features, and a probe on `untrained`."""
        constant, test = self.constant(), self.split.test
        guesses = self.guesses(constant[None]).repeat_interleave(len(test), 0)
        found = {self.constant_name: self.measure(guesses, test) if len(test) else {}}
        features = outputs.features(self.graph, self.node_type)
        if not features.learned and len(test) and features.width * len(constant) <= MAX_WEIGHTS:
            probe = self._fit(features.rows, features.row_size)

            def linear(nodes: Tensor) -> Tensor:
                return torch.cat([probe_outputs(probe, rows) for _, rows in features.chunks(nodes)])

            found["features"] = self._judge(linear)[0]["scores"]["test"]
        if untrained is not None:
            judged = self._judge(self._model(untrained, self._probe(untrained)))[0]
            found["untrained"] = judged["scores"]["test"]
        chosen = {name: scores.get(self.metric.name) for name, scores in found.items()}
        return {"baselines": chosen, "baseline_scores": found}

    def _outputs(self, outputs: Callable[..., ByType], graph: Graph, nodes: Tensor) -> Tensor:
        return outputs(graph, {self.node_type: nodes})[self.node_type]

    def _model(self, outputs: Callable[..., ByType], probe: Tensor | None) -> RowsOf:
        rows = partial(self._outputs, outputs, self.graph)
        return rows if probe is None else lambda nodes: probe_outputs(probe, rows(nodes))

    def _probe(self, outputs: Outputs) -> Tensor | None:
        if not self.probe_width:
            return None
        return self._fit(partial(self._outputs, outputs, self.seen), self.probe_width)

    def _fit(self, rows: RowsOf, row_size: int) -> Tensor:
        width = len(self.labels.names)
        return fit_probe(rows, row_size, self.split.train, self.truth, self.label_loss, width)

    def _guess(self, model: RowsOf, nodes: Tensor) -> tuple[Tensor, float]:
        """The guesses for `nodes` and their mean loss, never holding nodes by classes."""
        guesses, loss = [], 0.0
        for run in self.head.runs(nodes, len(self.truth)):
            out = model(run)
            guesses.append(self.guesses(out))
            loss += float(self.label_loss(out, self.truth[run])) * (len(run) / len(nodes))
        return torch.cat(guesses), loss

    def _judge(self, model: RowsOf) -> tuple[Report, dict[str, float]]:
        """The scores of `model`, and the choices on the validation nodes that they rest on."""
        parts = {"val": self.split.val, "test": self.split.test}
        scores: dict[str, Scores] = {"val": {}, "test": {}}
        choices: dict[str, float] = {}
        if len(nodes := torch.cat(list(parts.values()))):
            both = self._guess(model, nodes)[0].split(list(map(len, parts.values())))
            choices = self.choose(both[0]) if len(both[0]) else {}
            for (part, some), guesses in zip(parts.items(), both, strict=True):
                scores[part] = self.measure(guesses, some, **choices) if len(some) else {}
        chosen = {part: scores[part].get(self.metric.name) for part in parts}
        return {"metric": self.metric.name, **chosen, "scores": scores}, choices


def split_of(data: AnyData, node_type: NodeType, labelled: Tensor, settings: TaskSettings) -> Split:
    store, column = store_of(data, node_type), settings.split_by
    if column is None:
        validates = settings.patience > 0 and not settings.unsupervised
        return make_split(store, labelled, settings.seed_of_split, validates)
    was_read = getattr(data, "read_options", {}).get("split_by") == column and "node_time" in store
    order = store.node_time if was_read else order_column(store, column)
    return split_in_order(order, labelled, column)

"""What the tasks that learn a label for each node or edge have in common."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.edge_examples import LabelledEdges
from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.randomness import shuffled
from pyg_sage_ext.graph.split import check_existing, make_split
from pyg_sage_ext.io.write import Destination
from pyg_sage_ext.ops.blocks import NodeType, ends
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.probe import MAX_WEIGHTS, fit_probe, probe_outputs
from pyg_sage_ext.tasks.task import (
    ByType,
    Head,
    Outputs,
    Report,
    Seeds,
    Share,
    Task,
    TaskSettings,
)

RowsOf = Callable[[Tensor], Tensor]  # from nodes or examples to a row for each
Predictor = Callable[[Graph, Tensor], Tensor]  # the outputs of some examples on a graph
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
    """Each part of the split is predicted from the graph that it may see. `rows` are of `examples`,
    which are the nodes or edges that have a label or a part."""

    head: NodeHead
    fixed_shapes = True
    truth: Tensor  # each example's label, in the form that the loss reads
    constant_name: str  # of the baseline that ignores its input

    def __init__(self, graph: Graph, examples: Examples | None, settings: TaskSettings) -> None:
        super().__init__(graph, examples, settings)
        if examples is None or examples.target is None:
            raise ValueError("The graph has no labels (y). Give some, or add `unsupervised`.")
        examples, self.node_type = self.checked(examples), examples.node_type
        wanted = examples.known()
        for mask in examples.split.values():
            wanted = wanted | mask
        # Sorted, so that the order of a file's rows does not change the split.
        examples = examples.take(wanted)
        keys = (
            [*examples.nodes.view(len(examples), -1).T.flip(0), examples.time]
            if len(examples)
            else [examples.nodes]
        )
        order = np.lexsort([key.numpy() for key in keys if key is not None])
        self.examples = examples = examples.take(torch.from_numpy(order))
        self.pairs = LabelledEdges.of(graph) if examples.nodes.dim() == 2 else None
        self.as_of = examples.time is not None or self.pairs is not None
        self._seeds = torch.arange(len(examples)) if self.as_of else examples.nodes
        check_existing(examples, graph)
        assert self.examples.target is not None
        self.y: Tensor = self.examples.target
        validates = settings.patience > 0 and not settings.unsupervised
        self.split = make_split(self.examples, graph, settings.seed_of_split, validates)
        if len(self.split.train) == 0:
            raise ValueError(
                f"The training set is empty: none of the {int(self.examples.known().sum()):,} "
                "labels is in it. Check the labels and the split."
            )
        self.visible = self._visible()
        self.seen = self.train_graph = self.visible["train"]
        if examples.time is not None:
            end = float(examples.time[self.split.train].max())
            self.seen = self.seen.before(math.nextafter(end, math.inf))
            if not self.pairs and _has_edges(graph) and not _has_edges(self.seen):
                raise ValueError(
                    f"The last training label has the time {end:.10g}, which is earlier than every "
                    "edge, so training would see none. Check `label_time`."
                )
        self.probe_width = settings.hidden_channels if settings.unsupervised else 0

    def _visible(self) -> dict[str, Graph]:
        if self.pairs is None:
            return self.split.visible(self.graph, self.node_type, self.settings.inductive)
        # Held-out edges leave the graph. With times, a part sees its own earlier ones.
        val = self.pairs.without(self.graph, self.examples.take(self.split.test))
        train = self.pairs.without(val, self.examples.take(self.split.val))
        if self.examples.time is None:
            return dict.fromkeys(PARTS, train)
        return {"train": train, "val": val, "test": self.graph}

    @abstractmethod
    def checked(self, examples: Examples) -> Examples:
        """With targets of the task's own form."""

    @abstractmethod
    def label_loss(self, out: Tensor, truth: Tensor) -> Tensor:
        """The mean over rows of a loss."""

    @abstractmethod
    def constant(self) -> Tensor:
        """The one row of outputs that does best on the training nodes."""

    @abstractmethod
    def measure(self, guesses: Tensor, rows: Tensor, **choices: float) -> Scores:
        """Every metric of the `guesses` for `rows`, of which there is at least one."""

    def truth_of(self, rows: Tensor) -> Tensor:
        return tags.dense(tags.take(self.truth, rows))

    def guesses(self, out: Tensor) -> Tensor:
        """As much of the results as `measure` needs."""
        return self.head.results(out)

    def choose(self, guesses: Tensor) -> dict[str, float]:
        """Attributes of the head that are chosen on the validation nodes, such as a threshold."""
        return {}

    def score(self, guesses: Tensor, rows: Tensor) -> float | None:
        """The run's own metric on the validation nodes, which each epoch needs."""
        return self.measure(guesses, rows, **self.choose(guesses))[self.metric.name]

    def seen_nodes(self, node_type: NodeType) -> Tensor:
        if self.examples.time is not None:  # Those that training meets.
            met = (self.seen.degree(node_type) + self.seen.degree(node_type, True)).cpu() > 0
            types = ends(self.pairs.relation) if self.pairs else [self.node_type]
            trained = self.examples.nodes[self.split.train].view(len(self.split.train), -1)
            for name, nodes in zip(types, trained.T, strict=True):
                if name == node_type:
                    met[nodes] = True
            return met.nonzero().view(-1)
        if self.settings.inductive and node_type == self.node_type:
            return (~self.split.held_out).nonzero().view(-1)
        return super().seen_nodes(node_type)

    def featureless(self, node_type: NodeType) -> str:
        return "constant" if self.as_of else super().featureless(node_type)

    def fingerprint(self) -> list[Tensor]:
        times = [] if self.examples.time is None else [self.examples.time]
        y = self.y
        labels = [y.crow_indices(), y.col_indices(), y.values()] if y.is_sparse_csr else [y]
        return [self.examples.nodes, *labels, self.split.train, self.split.val, *times]

    def steps(self, batch_size: int) -> int:
        return math.ceil(len(self.split.train) / batch_size)

    def seeds(self, topology: Topology, batch_size: int, key: int, share: Share) -> Iterator[Seeds]:
        # Equal steps: a last batch of a few seeds would get a whole step of Adam for its noise.
        for joined in shuffled(self.split.train, key).tensor_split(self.steps(batch_size)):
            rows, weight = share(joined)
            nodes = {self.node_type: self._seeds[rows]}
            yield Seeds(nodes, self.truth_of(rows), weight, total=len(joined))

    def loss(self, out: ByType, truth: Tensor | None) -> Tensor:
        assert truth is not None
        return self.label_loss(out[self.node_type], truth)

    def validate(self, outputs: Outputs) -> tuple[float, float] | None:
        if len(rows := self.split.val) == 0:
            return None
        guesses, loss = self._guess(partial(self._outputs, outputs, self.visible["val"]), rows)
        return self.score(guesses, rows) or 0.0, loss

    def chance_loss(self) -> float | None:
        constant = self.constant()
        if len(rows := self.split.val) == 0:
            return None
        return self._guess(lambda some: constant.expand(len(some), -1), rows)[1]

    def scores(self, outputs: Outputs) -> Report:
        probe = self._probe(outputs)
        if self.head.probe is not None:
            self.head.probe.copy_(probe)  # type: ignore[arg-type]
        report, choices = self._judge(self._model(outputs, probe))
        vars(self.head).update(choices)
        if self.settings.sampled_scores:
            exact = self._judge(self._model(partial(outputs, exact=True), probe))[0]
            report["exact_test"] = exact["test"]
        sizes = {part: len(getattr(self.split, part)) for part in PARTS}
        if unused := int(self.examples.known().sum()) - sum(sizes.values()):
            report["unused_labels"] = unused
        report["examples"] = "edges" if self.pairs else "dated nodes" if self.as_of else "nodes"
        return report | {"nodes": sizes}

    def baselines(self, outputs: Outputs, untrained: Outputs | None) -> Report:
        """A constant, a linear model of a node's own features, and a probe on `untrained`."""
        constant, test = self.constant(), self.split.test
        guesses = self.guesses(constant[None]).repeat_interleave(len(test), 0)
        found = {self.constant_name: self.measure(guesses, test) if len(test) else {}}
        features = outputs.features(self.graph, self.node_type)
        if not features.learned and len(test) and features.width * len(constant) <= MAX_WEIGHTS:
            nodes = self._seeds
            probe = self._fit(lambda rows: features.rows(nodes[rows]), features.row_size)

            def linear(graph: Graph, rows: Tensor) -> Tensor:
                runs = features.chunks(nodes[rows])
                return torch.cat([probe_outputs(probe, run) for _, run in runs])

            found["features"] = self._judge(linear)[0]["scores"]["test"]
        if untrained is not None:
            judged = self._judge(self._model(untrained, self._probe(untrained)))[0]
            found["untrained"] = judged["scores"]["test"]
        chosen = {name: scores.get(self.metric.name) for name, scores in found.items()}
        return {"baselines": chosen, "baseline_scores": found}

    def _outputs(self, outputs: Callable[..., ByType], graph: Graph, rows: Tensor) -> Tensor:
        return outputs(graph, {self.node_type: self._seeds[rows]})[self.node_type]

    def _model(self, outputs: Callable[..., ByType], probe: Tensor | None) -> Predictor:
        model = partial(self._outputs, outputs)
        return model if probe is None else lambda *given: probe_outputs(probe, model(*given))

    def _probe(self, outputs: Outputs) -> Tensor | None:
        if not self.probe_width:
            return None
        return self._fit(partial(self._outputs, outputs, self.seen), self.probe_width)

    def _fit(self, rows: RowsOf, row_size: int) -> Tensor:
        width = len(self.head.names)
        return fit_probe(rows, row_size, self.split.train, self.truth_of, self.label_loss, width)

    def _guess(self, model: RowsOf, rows: Tensor) -> tuple[Tensor, float]:
        """The guesses for `rows` and their mean loss, never holding rows by classes."""
        guesses, loss = [], 0.0
        for run in self.head.runs(rows, self.graph.num_nodes[self.node_type]):
            out = model(run)
            guesses.append(self.guesses(out))
            loss += float(self.label_loss(out, self.truth_of(run))) * (len(run) / len(rows))
        return torch.cat(guesses), loss

    def _judge(self, model: Predictor) -> tuple[Report, dict[str, float]]:
        """The scores of `model`, and the choices on the validation nodes that they rest on."""
        parts = {part: rows for part in PARTS[1:] if len(rows := getattr(self.split, part))}
        guesses: dict[str, Tensor] = {}
        for graph in dict.fromkeys(self.visible[part] for part in parts):  # one pass for each
            some = {part: rows for part, rows in parts.items() if self.visible[part] is graph}
            found = self._guess(partial(model, graph), torch.cat([*some.values()]))[0]
            guesses |= zip(some, found.split([*map(len, some.values())]), strict=True)
        choices = self.choose(guesses["val"]) if "val" in parts else {}
        scores = {
            part: self.measure(guesses[part], parts[part], **choices) if part in parts else {}
            for part in PARTS[1:]
        }
        chosen = {part: found.get(self.metric.name) for part, found in scores.items()}
        return {"metric": self.metric.name, **chosen, "scores": scores}, choices


def _has_edges(graph: Graph) -> bool:
    return any(edges.index.numel() for edges in graph.edges.values())

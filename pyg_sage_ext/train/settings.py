"""The keywords of `fit` and the flags of the command. Imports no torch: `--help` reads it."""

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

T = TypeVar("T")

MAX_WIDTH = 65_536
MAX_LAYERS = 64
_LEAST_STEPS = 3  # between two validations, each of which may cost as much as many steps
_PATIENCE_STEPS, _LEAST_PATIENCE, _MIN_GAIN = 48, 3, 0.005
_LINK_GAIN = 0.02  # A ranking score is small, and its noise is a larger share of it.


def _setting(default: Any, kind: type, text: str, **metadata: Any) -> Any:
    """A field whose metadata holds `type` and `help`, and may hold argparse's `choices`, `nargs`
    and `metavar`, and the inclusive `limits` of a number."""
    return field(default=default, metadata={"type": kind, "help": text, **metadata})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to train and how. A setting left at None takes the recipe's value in `resolved`."""

    task: str = _setting(
        None,
        str,
        "what to learn: each node's classes, its amounts, or which links to expect (default: what "
        "the labels call for)",
        choices=("classification", "regression", "link"),
    )
    metric: str | None = _setting(
        None,
        str,
        "the validation score that picks the best epoch: accuracy, macro_f1, micro_f1, auc or ap; "
        "for a regression r2, rmse or mae; for links ndcg, recall or mrr (default: the first that "
        "fits)",
        metavar="NAME",
    )
    class_weight: str | None = _setting(
        None,
        str,
        "give each class the same weight in the loss, however rare",
        choices=("balanced",),
    )
    split_by: str | None = _setting(
        None,
        str,
        "train on the earliest nodes or links by this column of times, and test on the latest",
        metavar="COLUMN",
    )
    repeats: bool = _setting(
        False, bool, "links with times: also score and recommend the targets that a source has"
    )
    split_seed: int | None = _setting(
        None, int, "seed of a random split (default: the seed)", limits=(0, 2**63 - 1)
    )
    variant: str = _setting(
        None,
        str,
        "neighbour aggregator (default: mean; with edge features meanpool)",
        choices=("mean", "gcn", "meanpool", "maxpool", "lstm"),
    )
    recipe: str = _setting(
        "pyg",
        str,
        "the model and the defaults of the other settings: PyG's model, the paper's algorithms, "
        "or the authors' code",
        choices=("pyg", "paper", "authors"),
    )
    hidden_channels: int = _setting(
        None, int, "width of a layer's output (default: 128; for links 64)", limits=(1, MAX_WIDTH)
    )
    num_layers: int = _setting(
        None, int, "depth (default: one per fan-out, or 2; for links 1)", limits=(1, MAX_LAYERS)
    )
    num_neighbors: Sequence[int] = _setting(
        None,
        int,
        "fan-out of each hop from the seeds outwards, -1 for all (default: 10 25; for links 15)",
        nargs="+",
        limits=(-1, math.inf),
    )
    layer_norm: bool = _setting(False, bool, "normalise each node's row between layers")
    linear_head: bool = _setting(
        None, bool, "end in a linear layer after the graph layers (default: for a tall table)"
    )
    dropout: float = _setting(
        None, float, "dropout probability (default: 0.5; for a tall table 0.2)", limits=(0, 1)
    )
    epochs: int = _setting(None, int, "most epochs to run (default: 100)", limits=(1, math.inf))
    patience: int = _setting(
        None,
        int,
        "stop after this many epochs without a gain on validation, and keep the best epoch; "
        "0 runs every epoch and keeps the last (default: 48 steps' worth, and at least 3)",
        limits=(0, math.inf),
    )
    min_gain: float = _setting(
        None,
        float,
        "the share of the validation score, or of the loss at chance, that those epochs must "
        "gain (default: 0.005; 0 if patience is given)",
        limits=(0, 1),
    )
    average: bool = _setting(
        None,
        bool,
        "validate and keep a running average of the weights (default: for labels, links)",
    )
    passes: int = _setting(
        None,
        int,
        "passes over the training set in an epoch (default: enough for 3 steps; 1 if epochs, "
        "patience or steps per epoch are given)",
        limits=(1, math.inf),
    )
    steps_per_epoch: int | None = _setting(
        None, int, "end each epoch after this many steps", limits=(1, math.inf)
    )
    batch_size: int = _setting(
        512, int, "seeds, links or walk pairs per step and process", limits=(1, math.inf)
    )
    lr: float = _setting(
        None,
        float,
        "Adam's learning rate (default: 0.01; for a tall table 0.005)",
        limits=(0, math.inf),
    )
    weight_decay: float = _setting(
        None, float, "L2 penalty (default: 0.0005; for a tall table 0)", limits=(0, math.inf)
    )
    clip: float = _setting(
        None, float, "bound on each gradient element (default: 0, none)", limits=(0, math.inf)
    )
    resample: bool = _setting(None, bool, "draw neighbours anew at every layer (Algorithm 2)")
    neighbor_table: int = _setting(
        None,
        int,
        "sample from a fixed table of this many neighbours per node (default: 0, none)",
        limits=(0, MAX_WIDTH),
    )
    sampled_scores: bool = _setting(
        None, bool, "score from sampled neighbours, as the authors did, and not from all of them"
    )
    standardize: bool | None = _setting(
        None, bool, "scale features to mean 0 and variance 1 (default: if far from unit size)"
    )
    node_table: int = _setting(
        0,
        int,
        "without features, train a row of this width per node in place of degree features; "
        "not inductive",
        limits=(0, MAX_WIDTH),
    )
    inductive: bool = _setting(None, bool, "hide validation and test nodes from training")
    unsupervised: bool = _setting(False, bool, "learn from random walks instead of labels")
    walk_length: int = _setting(
        None, int, "unsupervised: nodes in a walk (default: 5)", limits=(2, 10_000)
    )
    walks_per_node: int = _setting(
        None, int, "unsupervised: walks per node and epoch (default: 1)", limits=(1, 1_000_000)
    )
    negatives: int = _setting(
        None, int, "unsupervised: negatives for each pair (default: 1)", limits=(1, MAX_WIDTH)
    )
    seed: int = _setting(0, int, "seed of the split, weights and batches", limits=(0, 2**63 - 1))
    device: str | None = _setting(
        None, str, "cpu, cuda, cuda:1, ... (default: where the graph is)", metavar="DEVICE"
    )
    precision: str = _setting(
        "fp32",
        str,
        "of the training steps: bf16 uses autocast, and tf32 a GPU's faster matrix "
        "multiplication; scores stay in fp32",
        choices=("fp32", "tf32", "bf16"),
    )
    cuda_graph: bool = _setting(True, bool, "on a GPU, replay each step as one CUDA graph")
    checkpoint: str | None = _setting(
        None, str, "folder that gets the state of training after each epoch", metavar="DIR"
    )
    resume: bool = _setting(False, bool, "go on from the checkpoint, if there is one yet")
    scratch: str | None = _setting(
        None, str, "folder for the activations of inference (default: memory)", metavar="DIR"
    )
    shard_features: bool = _setting(
        False, bool, "under torchrun, each process holds only its range of the feature rows"
    )
    baselines: bool = _setting(True, bool, "also score simple baselines")
    progress: bool = _setting(True, bool, "show progress on stderr")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is None:
                value = spec.default
            elif "nargs" not in spec.metadata:
                value = _checked(spec.name, value, spec.metadata)
            elif isinstance(value, list | tuple) and value:
                value = [_checked(spec.name, item, spec.metadata) for item in value]
            else:
                raise TypeError(f"{spec.name} must be a list such as [10, 25], not {value!r}.")
            object.__setattr__(self, spec.name, value)
        self._check_conflicts()

    def _check_conflicts(self) -> None:
        if self.num_layers and self.num_neighbors and self.num_layers != len(self.num_neighbors):
            raise ValueError(
                f"num_layers is {self.num_layers}, but num_neighbors has "
                f"{len(self.num_neighbors)} hops. Give one fan-out per layer."
            )
        if self.class_weight and self.task not in (None, "classification"):
            raise ValueError(f"class_weight needs classes, which a {self.task} has not. Drop it.")
        if self.linear_head and (self.recipe != "pyg" or self.unsupervised or self.task == "link"):
            raise ValueError("linear_head is for node labels under the default recipe. Drop it.")
        if self.repeats and self.task not in (None, "link"):
            raise ValueError("repeats is for links. Drop it, or add `task='link'`.")
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs `checkpoint`, the folder to go on from.")
        for name in ("unsupervised", "inductive"):
            if self.task == "link" and getattr(self, name):
                raise ValueError(
                    f"{name} is for node labels, but this run holds out links. Drop it."
                )
        if self.node_table and self.inductive:
            raise ValueError(
                "node_table learns a row per node, so it cannot be inductive. Drop one of the two."
            )
        if self.node_table and self.standardize:
            raise ValueError("node_table has no features to standardize. Drop one of the two.")
        for name in ("walk_length", "walks_per_node", "negatives"):
            if getattr(self, name) is not None and not self.unsupervised:
                raise ValueError(
                    f"{name} has no effect on supervised training. Add `unsupervised`."
                )

    def resolved(self, tall_table: bool = False, steps: int = 1) -> "Settings":
        """These settings, with the recipe's value for each one that was not given. A `tall_table`
        has many labelled rows for its few columns, and one pass over them takes `steps`."""
        supervised, unsupervised = _RECIPES[self.recipe]
        own = _WALKS | unsupervised if self.unsupervised else _TASKS[self.task or "classification"]
        values = _COMMON | supervised | own
        if tall_table and self.recipe == "pyg":
            values |= _TALL_TABLE
        if self.recipe == "pyg" and not self.unsupervised and self.task != "link":
            values |= self._by_steps(steps)
        if self.task == "link" and self.patience is None:
            values["min_gain"] = _LINK_GAIN
        if self.node_table:
            values |= {"inductive": False, "standardize": False}
        if self.inductive and not self.unsupervised:
            # Choosing the epoch is the last way in which validation nodes could shape the weights.
            values |= {"patience": 0, "epochs": min(values["epochs"], 30), "passes": 1}
        depth = self.num_layers or len(self.num_neighbors or values["num_neighbors"])
        values["num_layers"] = depth
        if depth != len(values["num_neighbors"]):
            deep = [15, 10] + [5] * (depth - 2)
            values["num_neighbors"] = [10, 25][-depth:] if depth < 3 else deep
        return replace(self, **{k: v for k, v in values.items() if getattr(self, k) is None})

    def _by_steps(self, steps: int) -> dict[str, Any]:
        """A model learns by the step, and an epoch may have one step or thousands. Whoever counts
        in epochs gets epochs of one pass, and any gain counts."""
        counts_epochs = (self.epochs, self.patience, self.steps_per_epoch) != (None,) * 3
        passes = self.passes or (1 if counts_epochs else math.ceil(_LEAST_STEPS / steps))
        steps = min(passes * steps, self.steps_per_epoch or passes * steps)
        return {
            "passes": passes,
            "patience": max(math.ceil(_PATIENCE_STEPS / steps), _LEAST_PATIENCE),
            "min_gain": _MIN_GAIN if self.patience is None else 0.0,
            "average": True,
        }

    def part(self, kind: type[T]) -> T:
        """The settings that the dataclass `kind` has fields for, as one of that kind."""
        return kind(**{spec.name: getattr(self, spec.name) for spec in fields(kind)})  # type: ignore[arg-type]

    def of_model(self) -> dict[str, Any]:
        """The settings that shape the weights, as JSON values."""
        return {name: value for name, value in asdict(self).items() if name not in _SURROUNDINGS}


_COMMON: dict[str, Any] = {
    "task": "classification",
    "variant": "mean",
    "hidden_channels": 128,
    "num_neighbors": [10, 25],
    "linear_head": False,
    "dropout": 0.5,
    "epochs": 100,
    "patience": 10,
    "min_gain": 0.0,
    "average": False,
    "passes": 1,
    "lr": 0.01,
    "weight_decay": 5e-4,
    "clip": 0.0,
    "resample": False,
    "neighbor_table": 0,
    "sampled_scores": False,
    "inductive": False,
}
# Each task's changes to _COMMON.
_TASKS: dict[str, dict[str, Any]] = {
    "classification": {},
    "regression": {},
    # A source is one layer over its targets. Weight decay would erase the rows of rare targets.
    "link": {
        "num_neighbors": [15],
        "dropout": 0.0,
        "weight_decay": 0.0,
        "hidden_channels": 64,
        "epochs": 30,
        "patience": 3,
        "average": True,
        "inductive": False,
    },
}
# The common values keep a model from memorising a few labels by thousands of words. With many
# labels and few columns they underfit, since the work lies in how the columns interact.
_TALL_TABLE: dict[str, Any] = {
    "linear_head": True,
    "dropout": 0.2,
    "weight_decay": 0.0,
    "lr": 0.005,
}
_WALKS: dict[str, Any] = {"walk_length": 5, "walks_per_node": 1, "negatives": 1}
_PAPER: dict[str, Any] = {
    "hidden_channels": 256,
    "dropout": 0.0,
    "weight_decay": 0.0,
    "resample": True,
}
_AUTHORS: dict[str, Any] = _PAPER | {
    "epochs": 10,
    "patience": 0,
    "clip": 5.0,
    "resample": False,  # Unlike Algorithm 2, their code uses a node's draw in every layer.
    "neighbor_table": 128,
    "sampled_scores": True,
    "standardize": True,
    "inductive": True,
}
_UNSUPERVISED: dict[str, Any] = {"epochs": 20, "patience": 3, "lr": 0.001}

# Each recipe's changes to _COMMON, and its further changes when unsupervised.
_RECIPES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "pyg": ({}, _UNSUPERVISED),
    "paper": (_PAPER, _UNSUPERVISED),
    "authors": (_AUTHORS, {"epochs": 1, "lr": 1e-5, "walks_per_node": 50, "negatives": 20}),
}

# The settings that say where and how a run happens, and are no part of the model.
_SURROUNDINGS = (
    "device",
    "cuda_graph",
    "checkpoint",
    "resume",
    "scratch",
    "shard_features",
    "baselines",
    "progress",
)


def _checked(name: str, value: Any, metadata: Any) -> Any:
    """`value` as a plain bool, int, float or str, fit for JSON."""
    kind = metadata["type"]
    if metadata.get("metavar") == "DIR" and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "device" or (name == "split_by" and isinstance(value, int)):
        value = str(value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}.")
    if "choices" in metadata and value not in metadata["choices"]:
        raise ValueError(f"{name} is {value!r}. Choose from: {', '.join(metadata['choices'])}.")
    if "limits" in metadata:
        low, high = metadata["limits"]
        if not low <= value <= high or value == math.inf:
            bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high:,}"
            raise ValueError(f"{name} is {value}, but must be {bounds}.")
    return kind(value)

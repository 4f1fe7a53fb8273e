"""The graphs that the benchmarks run on: generated workloads, and real graphs from a folder."""

import csv
import itertools
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import to_undirected

import pyg_sage_ext
from pyg_sage_ext.io.datasets import load_dataset


@dataclass(frozen=True)
class Workload:
    """The size of a graph, and of the model and batches that train on it."""

    name: str
    num_nodes: int
    num_edges: int  # directed
    num_features: int
    num_classes: int
    fan_out: tuple[int, ...] = (25, 10)
    batch_size: int = 512
    width: int = 256
    seed_type: str | None = None

    def scaled(self, share: float) -> "Workload":
        """That share of the nodes, edges and seeds. Degrees and widths stay."""
        return replace(
            self,
            num_nodes=max(int(self.num_nodes * share), 32),
            num_edges=max(int(self.num_edges * share), 64),
            batch_size=max(int(self.batch_size * share), 8),
        )

    def layer_widths(self) -> list[tuple[int, int]]:
        hidden = [self.width] * (len(self.fan_out) - 1)
        return list(itertools.pairwise([self.num_features, *hidden, self.num_classes]))

    def edges(self) -> Tensor:
        """Unsorted edges in both directions, with a few very large hubs."""
        generator = torch.Generator().manual_seed(0)
        names = torch.randperm(self.num_nodes, generator=generator)
        ends = _skewed(names, (2, self.num_edges // 2), generator)
        return torch.cat([ends, ends.flip(0)], dim=1)

    def graph(self, device: torch.device | str = "cpu") -> Data:
        """The same graph on every call and device."""
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(self.num_nodes, self.num_features, generator=generator)
        y = torch.randint(self.num_classes, (self.num_nodes,), generator=generator)
        return Data(x=x, edge_index=self.edges(), y=y).to(device)

    def batch(self, data: Data) -> Data:
        """One sampled batch of `data`, with its features."""
        loader = pyg_sage_ext.NeighborLoader(
            data, list(self.fan_out), self.seed_type, batch_size=self.batch_size
        )
        torch.manual_seed(0)
        return next(iter(loader))


_MAG_NODES = {"paper": 92_000, "author": 142_000, "institution": 1_100, "field": 7_500}
_MAG_EDGES = {
    ("author", "writes", "paper"): 893_000,
    ("paper", "cites", "paper"): 677_000,
    ("paper", "has_topic", "field"): 938_000,
    ("author", "affiliated_with", "institution"): 130_000,
}


class Mag(Workload):
    """Its nodes and edges are shared out among the types of ogbn-mag, in their proportions."""

    def graph(self, device: torch.device | str = "cpu") -> HeteroData:
        generator, data, names = torch.Generator().manual_seed(0), HeteroData(), {}
        for kind, full in _MAG_NODES.items():
            size = max(full * self.num_nodes // MAG.num_nodes, 2)
            data[kind].x = torch.randn(size, self.num_features, generator=generator)
            names[kind] = torch.randperm(size, generator=generator)
        papers = len(names["paper"])
        data["paper"].y = torch.randint(self.num_classes, (papers,), generator=generator)
        for (source, name, target), full in _MAG_EDGES.items():
            size = full * self.num_edges // MAG.num_edges
            ends = torch.stack([_skewed(names[k], (size,), generator) for k in (source, target)])
            if source == target:
                data[source, name, target].edge_index = torch.cat([ends, ends.flip(0)], dim=1)
            else:
                data[source, name, target].edge_index = ends
                data[target, f"rev_{name}", source].edge_index = ends.flip(0)
        return data.to(device)


def _skewed(names: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draws from `names`, the first ones far more often than the last."""
    draws = torch.rand(shape, generator=generator, dtype=torch.float64)
    return names[draws.square_().mul_(len(names)).long()]


MAG = Mag(
    "mag",
    num_nodes=sum(_MAG_NODES.values()),
    num_edges=2 * sum(_MAG_EDGES.values()),
    num_features=128,
    num_classes=64,
    fan_out=(10, 10),
    batch_size=1024,
    width=64,
    seed_type="paper",
)
PRODUCTS = Workload("products", 500_000, 25_000_000, 100, 47, (15, 10, 5), 1024)
REDDIT = Workload("reddit", 230_000, 23_000_000, 602, 41)
SKEWED = Workload("skewed", 200_000, 4_000_000, 128, 47, (15, 10, 5), 256, 128)
HUBS = Workload("hubs", 10_000, 500_000, 100, 47)  # small enough for peers to take whole

# The sizes of the real graphs, so that a generated one can stand in where they are absent.
REAL = {
    workload.name: workload
    for workload in (
        Workload("Cora", 2_708, 10_556, 1_433, 7),
        Workload("PubMed", 19_717, 88_648, 500, 3),
        Workload("Photo", 7_650, 238_162, 745, 8),
        Workload("facebook", 22_470, 341_825, 4_714, 4, (10, 25), width=128),
        Workload("ppi", 56_944, 1_612_348, 50, 121),
    )
}
_WORDS_PER_PAGE = 14  # facebook's mean


def real_graph(name: str, folder: Path) -> Data:
    """One of `REAL`, from ``folder/name``, which is only read. facebook's `x` is sparse."""
    if not (folder / name).is_dir():
        raise FileNotFoundError(f"There is no folder {folder / name}.")
    if name == "facebook":
        return _facebook(folder / name)
    if name == "ppi":
        with np.load(folder / name / "ppi.npz") as file:
            x, edges = torch.from_numpy(file["x"]), torch.from_numpy(file["edges"])
        return Data(x=x.float(), edge_index=to_undirected(edges.long()))
    with tempfile.TemporaryDirectory() as root:  # PyG writes beside the raw files
        Path(root, name).mkdir()
        Path(root, name, "raw").symlink_to((folder / name / "raw").resolve())
        return load_dataset(name, root)


def stand_in(workload: Workload) -> Data:
    """The workload's generated graph, with bag-of-words features where the real one has them."""
    if workload.name != "facebook":
        return workload.graph()
    data = replace(workload, num_features=1).graph()
    generator = torch.Generator().manual_seed(2)
    shape = (workload.num_nodes, _WORDS_PER_PAGE)
    words = torch.randint(workload.num_features, shape, generator=generator)
    data.x = _bags(words.tolist(), workload.num_features)
    return data


def _facebook(folder: Path) -> Data:
    edges = np.loadtxt(folder / "facebook_edges.csv", np.int64, delimiter=",", skiprows=1)
    with open(folder / "facebook_target.csv", encoding="utf-8", newline="") as file:
        kinds = {int(row["id"]): row["page_type"] for row in csv.DictReader(file)}
    words = json.loads((folder / "facebook_features.json").read_bytes())
    nodes = range(len(kinds))
    return Data(
        x=_bags([words[str(node)] for node in nodes], REAL["facebook"].num_features),
        edge_index=to_undirected(torch.from_numpy(edges).T),
        y=torch.from_numpy(np.unique([kinds[node] for node in nodes], return_inverse=True)[1]),
    )


def _bags(words: list[list[int]], width: int) -> Tensor:
    ones = torch.tensor([(row, word) for row, bag in enumerate(words) for word in set(bag)]).T
    shape = (len(words), width)
    values = torch.ones(ones.size(1))
    return torch.sparse_coo_tensor(ones, values, shape, check_invariants=True).to_sparse_csr()

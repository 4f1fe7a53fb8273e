"""Public data sets by name, through PyG's classes."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The command lists the names in its help, without waiting for torch.
    from torch_geometric.data import Data

# PyG's class for each name. These make a folder of that name under their root.
_FAMILIES = {
    "Cora": "Planetoid",
    "CiteSeer": "Planetoid",
    "PubMed": "Planetoid",
    "Photo": "Amazon",
    "Computers": "Amazon",
    "CS": "Coauthor",
    "Physics": "Coauthor",
}
# These are classes of their own, and write straight into their root. One raw file of each:
_SINGLES = {
    "PPI": "train_graph.json",
    "Reddit": "reddit_data.npz",
    "Reddit2": "adj_full.npz",
    "Flickr": "adj_full.npz",
    "Yelp": "adj_full.npz",
}
GENERATED = "generated"
DATASETS = (GENERATED, *_FAMILIES, *_SINGLES)


def load_dataset(name: str, root: str | os.PathLike[str]) -> "Data":
    """The data set ``name`` (in any letter case) as one graph, with its published split if any.

    PyG downloads it into ``root/name`` unless it is there. Its messages go to stderr.
    """
    known = {known.lower(): known for known in DATASETS}
    if name.lower() not in known:
        raise ValueError(f"Unknown data set {name!r}. Choose one of {', '.join(DATASETS)}.")
    name, folder = known[name.lower()], Path(root).expanduser()
    if name == GENERATED:
        from pyg_sage_ext.io.generated import generated_graph

        return generated_graph()
    try:
        with redirect_stdout(sys.stderr), _one_process_at_a_time(folder):
            return _load(name, folder)
    except Exception as error:  # Downloads fail with the types of whichever client PyG uses.
        raise OSError(
            f"Cannot load {name} from {folder}: {error}. PyG needs its files in "
            f"{folder / name / 'raw'} or a network to fetch them, and must be able to write there."
        ) from error


def _load(name: str, root: Path) -> "Data":
    from torch_geometric import datasets

    if name in _FAMILIES:
        return getattr(datasets, _FAMILIES[name])(str(root), name)[0]
    # Sharing a root, they would load each other's processed files.
    own_root = root if (root / "raw" / _SINGLES[name]).exists() else root / name
    return _ppi(own_root) if name == "PPI" else getattr(datasets, name)(str(own_root))[0]


def _ppi(root: Path) -> "Data":
    """PPI's 24 graphs side by side, each wholly in one split."""
    import torch
    from torch_geometric.data import Batch, Data
    from torch_geometric.datasets import PPI

    splits = {split: list(PPI(str(root), split)) for split in ("train", "val", "test")}
    joined = Batch.from_data_list([graph for graphs in splits.values() for graph in graphs])
    data = Data(x=joined.x, edge_index=joined.edge_index, y=joined.y)
    sizes = torch.tensor([sum(graph.num_nodes for graph in graphs) for graphs in splits.values()])
    for number, split in enumerate(splits):
        data[f"{split}_mask"] = torch.repeat_interleave(sizes) == number
    return data


def _one_process_at_a_time(root: Path) -> AbstractContextManager[Any]:
    """Keeps the ranks of a job from reading files that another is still downloading or writing."""
    from filelock import FileLock  # Comes with torch.

    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return nullcontext()
    root.mkdir(parents=True, exist_ok=True)
    return FileLock(root / ".lock") if os.access(root, os.W_OK) else nullcontext()

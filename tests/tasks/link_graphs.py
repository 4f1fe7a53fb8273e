"""Small graphs whose links can, or cannot, be predicted."""

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import coalesce, to_undirected

from pyg_sage_ext import fit

BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")
GROUPS = 8


def _pairs(num_sources, num_targets, count, grouped):
    """If `grouped`, each pair's ends are equal modulo `GROUPS`."""
    draws = torch.Generator().manual_seed(1)
    source, target = (
        torch.randint(n, (count,), generator=draws) for n in (num_sources, num_targets)
    )
    return torch.stack([source, target - (target - source) % GROUPS * grouped]) % torch.tensor(
        [[num_sources], [num_targets]]
    )


def shop(users=120, items=240, links=1500, grouped=True):
    data = HeteroData()
    for kind, size in ("user", users), ("item", items):
        data[kind].num_nodes, data[kind].node_ids = size, [f"{kind[0]}{n}" for n in range(size)]
    data[BUYS].edge_index = coalesce(_pairs(users, items, links, grouped))
    return data


def friends(nodes=240, links=1200, grouped=True):
    return Data(edge_index=to_undirected(_pairs(nodes, nodes, links, grouped)), num_nodes=nodes)


def link_fit(data, **options):
    quick = {"hidden_channels": 16, "epochs": 2, "lr": 0.02, "batch_size": 256, "progress": False}
    return fit(data, task="link", **quick | options)


def as_set(pairs):
    return set(zip(*pairs.tolist(), strict=True))

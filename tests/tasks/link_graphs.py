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


def log(pairs, users=None, items=None, **attributes):
    """A shop with these purchases, [2, L], and attributes such as `edge_time`."""
    data = shop(users or int(pairs[0].max()) + 1, items or int(pairs[1].max()) + 1, 0)
    data[BUYS].update({"edge_index": pairs, **attributes})
    data.predict = BUYS
    return data


def picks(users=150, items=200, each=10, shift=0, seed=0):
    """Distinct items for each user: of the group `shift` after the user's own, or any if None."""
    scores = torch.rand(users, items, generator=torch.Generator().manual_seed(seed))
    if shift is not None:
        scores += (torch.arange(users)[:, None] + shift - torch.arange(items)) % GROUPS == 0
    return torch.stack([torch.arange(users).repeat_interleave(each), scores.topk(each)[1].view(-1)])


def share_of_group(found, shift=0):
    """How much of the lists is of the group `shift` after their source's."""

    def number(node):
        return int(str(node).lstrip("ui"))

    listed = [(a, b) for a, targets in zip(found.ids, found.targets, strict=True) for b in targets]
    return sum((number(a) + shift - number(b)) % GROUPS == 0 for a, b in listed) / len(listed)

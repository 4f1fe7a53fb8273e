import numpy as np
import torch

from pyg_sage_ext.tasks import link_baselines as classic
from tests.tasks.link_graphs import picks


def dense(scores, sources, width):
    rows, targets, values = scores(sources)
    return torch.zeros(len(sources), width).index_put_((rows, targets), values, accumulate=True)


def test_item_knn_sums_the_cosines_with_a_sources_items(monkeypatch):
    monkeypatch.setattr(classic, "_WORK_AT_ONCE", 100)
    links, sources = (
        classic.matrix(picks(40, 60, 6, shift=None), (41, 61)),
        torch.tensor([3, 40, 7]),
    )
    x = torch.from_numpy(links.toarray())
    unit = torch.nn.functional.normalize(x, dim=0)
    cosines = (unit.T @ unit).fill_diagonal_(0)
    found = dense(classic.item_knn(links, links, sources, 0), sources, 61)
    torch.testing.assert_close(found, x[sources] @ cosines)


def test_common_neighbors_are_counted_in_either_direction():
    links, sources = classic.matrix(picks(30, 30, 3, shift=None), (30, 30)), torch.tensor([2, 9])
    both = torch.from_numpy((links + links.T).toarray()).clamp(max=1)
    found = dense(classic.common_neighbors(links, sources, 0), sources, 30)
    torch.testing.assert_close(found, (both @ both)[sources])


def test_a_hub_is_thinned_until_the_work_follows_the_links(monkeypatch):
    monkeypatch.setattr(classic, "_LEAST_WORK", 0)
    hub = torch.stack([torch.full((5000,), 150), torch.arange(5000)])
    links = classic.matrix(torch.cat([picks(), hub], 1), (151, 5000))
    degrees = np.diff(links.indptr)
    kept = np.diff(classic._thinned(links, degrees, 0).indptr)
    assert (kept[:150] == 10).all() and 0 < degrees @ kept < 1.3 * 64 * links.nnz

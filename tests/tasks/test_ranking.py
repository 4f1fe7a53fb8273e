import pytest
import torch
from torch_geometric.metrics import LinkPredMRR, LinkPredNDCG, LinkPredRecall

from pyg_sage_ext.graph.links import Lists
from pyg_sage_ext.tasks import ranking
from pyg_sage_ext.tasks.linker import Linker


@pytest.mark.parametrize("one_type", [False, True])
@pytest.mark.parametrize("k", [1, 7, 50])
def test_chunks_give_the_top_of_the_whole_matrix(monkeypatch, k, one_type):
    monkeypatch.setattr(ranking, "_SOURCES_AT_ONCE", 4)
    monkeypatch.setattr(ranking, "_SCORES_AT_ONCE", 36)
    z, sources = torch.randn(30, 5, dtype=torch.float64), torch.tensor([3, 29, 3, 0, 8, 17])
    linked = torch.rand(30, 30) < 0.3
    known = Lists.by_source(linked.nonzero().T, 30, 30)
    head, allowed = Linker(None if one_type else ("user", "buys", "item")), torch.rand(30) < 0.8

    def offsets(run):
        return head.offsets(run, known.take(run), None, None)

    runs = ranking.best_targets(sources, z[sources], z.split([20, 10]), offsets, k, allowed)
    _, targets, scores = map(torch.cat, zip(*runs, strict=True))
    whole = (z @ z.T).masked_fill(linked | ~allowed | (torch.eye(30).bool() & one_type), -torch.inf)
    best, places = whole[sources].topk(min(k, 30))
    assert torch.equal(targets, places.masked_fill(best.isinf(), -1))
    torch.testing.assert_close(scores, best.masked_fill(best.isinf(), torch.nan), equal_nan=True)


def test_scores_are_those_of_pygs_metrics():
    truth = torch.rand(40, 30) < torch.rand(40, 1) / 2
    truth[:, 0] = True
    ranked, links = torch.rand(40, 30).topk(6).indices, truth.nonzero().T
    found = ranking.ranking_scores(ranked, Lists.by_source(links, 40, 30))
    for name, kind in {"recall": LinkPredRecall, "ndcg": LinkPredNDCG, "mrr": LinkPredMRR}.items():
        metric = kind(6)
        metric.update(ranked, links)
        assert found[name] == pytest.approx(float(metric.compute()), rel=1e-5)


def test_an_unfilled_rank_is_never_a_hit():
    truth = Lists.by_source(torch.tensor([[0, 1], [2, 0]]), 2, 3)
    assert ranking.ranking_scores(torch.tensor([[1, -1], [-1, -1]]), truth)["recall"] == 0

import pytest
import torch

from pyg_sage_ext.sampling.negatives import DegreeNegatives
from tests.loader.graphs import fits


def test_negatives_follow_the_degree_to_the_power_of_three_quarters():
    drawn = DegreeNegatives(torch.tensor([0, 1, 16, 0, 81, 0])).draw(20_000, key=0)
    assert fits(drawn.tolist(), {1: 1 / 36, 2: 8 / 36, 4: 27 / 36})


def test_a_key_fixes_the_negatives():
    negatives = DegreeNegatives(torch.arange(100))
    one, same, other = (negatives.draw(20, key).tolist() for key in (1, 1, 2))
    assert one == same != other


def test_a_graph_without_edges_has_no_negatives():
    with pytest.raises(ValueError, match="0 for every node"):
        DegreeNegatives(torch.zeros(3, dtype=torch.int64))

import pytest
import torch

from tests.train.helpers import quick_fit, small_graph, task_of, typed_graph

NO_MASKS = {"train_mask": None, "val_mask": None, "test_mask": None}


def test_split_seed_holds_the_split_while_the_seed_varies():
    data = small_graph(**NO_MASKS)
    first, second = (task_of(data, seed=seed, split_seed=5).split for seed in (0, 1))
    assert torch.equal(first.test, second.test)
    assert torch.equal(first.test, task_of(data, seed=5).split.test)
    assert not torch.equal(first.test, task_of(data).split.test)


def test_split_by_trains_on_the_earliest_and_tests_on_the_latest():
    day = torch.randperm(240)
    split = task_of(small_graph(day=day), split_by="day").split
    found = [sorted(day[part].tolist()) for part in (split.train, split.val, split.test)]
    assert found == [[*range(144)], [*range(144, 192)], [*range(192, 240)]]


@pytest.mark.parametrize("counts", [[80, 80, 80], [238, 1, 1], [1, 1, 238], [100, 50, 50, 40]])
def test_nodes_of_one_day_stay_together_and_no_part_is_empty(counts):
    day = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    split = task_of(small_graph(day=day), split_by="day").split
    assert day[split.train].max() < day[split.val].min()
    assert day[split.val].max() < day[split.test].min()


def test_a_node_without_a_date_is_in_no_part():
    day = torch.arange(240.0).index_fill(0, torch.tensor(7), torch.nan)
    split = task_of(small_graph(day=day), split_by="day").split
    assert sorted(torch.cat([split.train, split.val, split.test])) == [*range(7), *range(8, 240)]


@pytest.mark.parametrize(("name", "words"), [("day", "three different"), ("when", "'when'")])
def test_a_column_that_cannot_order_the_nodes_is_refused(name, words):
    with pytest.raises(ValueError, match=words):
        task_of(small_graph(day=torch.arange(240) % 2), split_by=name)


def test_split_by_heeds_the_times_of_the_other_types_and_a_checkpoint_knows_them(tmp_path):
    data = typed_graph()
    data["paper"].day, data["author"].node_time = torch.arange(240), torch.arange(90) * 3
    authors = task_of(data, split_by="day").train_graph.edges["author", "wrote", "paper"].index[0]
    assert int(authors.max()) * 3 < 144
    quick_fit(data, split_by="day", epochs=1, checkpoint=tmp_path)
    data["author"].node_time = torch.arange(90)
    with pytest.raises(ValueError, match="other data"):
        quick_fit(data, split_by="day", checkpoint=tmp_path, resume=True)


def test_the_nodes_own_times_do_not_stand_in_for_a_misspelt_column():
    with pytest.raises(ValueError, match="'dya'"):
        task_of(small_graph(node_time=torch.arange(240)), split_by="dya")

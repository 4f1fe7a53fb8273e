import pytest
import torch

from benchmarks import timing


@pytest.fixture
def race(monkeypatch):
    """Runs contenders of known cost on a made-up clock; gives their times and order."""

    def run(costs, seconds, **options):
        order = []
        monkeypatch.setattr(timing, "perf_counter", lambda: sum(costs[name] for name in order))
        calls = {name: lambda name=name: order.append(name) for name in costs}
        return timing.measure(calls, seconds, **options), "".join(order)

    return run


def test_contenders_take_turns_and_the_warm_up_is_not_counted(race):
    times, order = race({"a": 1, "b": 1}, 5)
    assert order == "ab" * 6
    assert times == {"a": [1000] * 5, "b": [1000] * 5}


def test_runs_follow_the_budget_and_the_slowest_still_runs_once(race):
    times, _ = race({"a": 1, "b": 16, "c": 32, "d": 1024}, 16, warm_up=False)
    assert {name: len(ms) for name, ms in times.items()} == {"a": 16, "b": 4, "c": 2, "d": 1}


@pytest.mark.parametrize(
    "spoil", [lambda x: x * 1.001, lambda x: x[:1], lambda x: x.log(), lambda x: x.flip(0)]
)
def test_a_different_result_is_refused(spoil):
    x = torch.randn(20, 4)
    timing.check_equal("peer", x * (1 + 1e-6), x)
    with pytest.raises(timing.Mismatch, match="peer"):
        timing.check_equal("peer", spoil(x), x)

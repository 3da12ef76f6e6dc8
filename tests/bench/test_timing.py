"""The schedule of a race."""

from bench.config import Timing
from bench.timing import Race, plan_rounds


def test_every_round_runs_every_contender_once():
    calls = []
    timers = {name: lambda name=name: calls.append(name) or 1.0 for name in ("plain", "psg", "peer")}
    times = Race(timers, Timing(6, 6, 100)).finish()
    rounds = [tuple(calls[start : start + 3]) for start in range(0, len(calls), 3)]
    assert [sorted(names) for names in rounds] == [sorted(timers)] * 7
    assert len(set(rounds[1:])) > 1
    assert [len(figures.seconds) for figures in times.values()] == [6, 6, 6]


def test_a_ratio_is_to_the_plain_step_of_its_round_and_a_failure_drops_out():
    seconds = {"plain": [9, 1, 2, 4], "psg": [9, 2, 4, 8], "fails": [9, 1, None], "never": [None]}
    times = Race({name: iter(values).__next__ for name, values in seconds.items()}, Timing(3, 3, 1)).finish()
    assert list(times) == ["plain", "psg"]
    assert (times["psg"].median_seconds, times["psg"].ratio, times["psg"].ratio_quartiles) == (4, 2, (2, 2))


def test_only_a_very_slow_peer_runs_fewer_rounds():
    timing = Timing(min_rounds=5, max_rounds=50, seconds=8)
    warm_up = {"plain": 0.25, "psg": 3, "near": 2.4, "slow": 3, "slowest": 20}
    assert plan_rounds(warm_up, timing) == {"plain": 5, "psg": 5, "near": 5, "slow": 2, "slowest": 0}
    assert plan_rounds({"plain": 0.125, "psg": 0.125}, timing) == {"plain": 32, "psg": 32}
    assert plan_rounds({"plain": 0.001, "psg": 0.001}, timing) == {"plain": 50, "psg": 50}


def test_peers_with_a_budget_take_no_rounds_from_psg():
    timing = Timing(min_rounds=5, max_rounds=50, seconds=8, peer_seconds=2, min_peer_rounds=3)
    warm_up = {"plain": 0.25, "psg": 0.25, "close": 0.3, "quick": 0.5, "near": 2.4, "slow": 3}
    assert plan_rounds(warm_up, timing) == {"plain": 16, "psg": 16, "close": 16, "quick": 4, "near": 3, "slow": 0}

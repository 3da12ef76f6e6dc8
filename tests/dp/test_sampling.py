"""The sampler's distribution, and where its randomness comes from."""

import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DataLoader

import psg
from psg.dp import PoissonSampler

LEVEL = 1e-3  # every test is seeded


def memberships(size, batch_size, steps):
    table = np.zeros((steps, size), bool)
    for row, indices in zip(table, PoissonSampler(size, batch_size=batch_size, steps=steps, seed=0), strict=True):
        row[indices] = True
    return table


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_every_subset_has_its_probability(batch_size):
    """That is the whole law: the rate, independence between records, and the sizes."""
    table, rate = memberships(5, batch_size, 20_000), batch_size / 5
    counts = np.bincount(table @ 2 ** np.arange(5), minlength=32)
    members = np.array([subset.bit_count() for subset in range(32)])
    assert stats.chisquare(counts, len(table) * rate**members * (1 - rate) ** (5 - members)).pvalue > LEVEL


def test_sizes_and_records_in_a_larger_dataset():
    table = memberships(1000, 30, 4000)
    sizes, law = table.sum(1), stats.binom(1000, 0.03)
    edges = np.arange(18, 44)
    expected = np.diff([0, *law.cdf(edges), 1]) * len(sizes)
    assert stats.chisquare(np.bincount(np.searchsorted(edges, sizes)), expected).pvalue > LEVEL
    assert stats.chisquare(table.sum(0)).pvalue > LEVEL


def test_steps_are_independent():
    table = memberships(50, 10, 4000)
    pairs = np.bincount((2 * table[::2] + table[1::2]).ravel())
    assert stats.chisquare(pairs, pairs.sum() * np.array([0.64, 0.16, 0.16, 0.04])).pvalue > LEVEL


@settings(max_examples=60, derandomize=True, deadline=None)
@given(size=st.integers(1, 10**13), batch_size=st.integers(1, 300), seed=st.integers(-(2**200), 2**200))
def test_a_batch_is_distinct_records_in_order(size, batch_size, seed):
    batch_size = min(size, batch_size)
    for indices in PoissonSampler(size, batch_size=batch_size, steps=3, seed=seed):
        assert indices == sorted(set(indices))
        assert all(type(index) is int and 0 <= index < size for index in indices)
        assert abs(len(indices) - batch_size) <= 7 * (batch_size * (1 - batch_size / size)) ** 0.5


def first(seed):
    return next(iter(PoissonSampler(1000, batch_size=100, steps=1, seed=seed)))


def test_every_bit_of_a_seed_counts():
    assert first(7) == first(np.int64(7))
    assert len({tuple(first(seed)) for seed in (7, -7, 7 + 2**32, 7 + 2**64, 7 + 2**300)}) == 5


def test_the_global_seeds_play_no_part():
    def drawn():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return first(None), (torch.rand(()).item(), random.random(), np.random.rand())

    (a, after_a), (b, after_b) = drawn(), drawn()
    assert (a != b, after_a) == (True, after_b)


def test_another_pass_and_a_copy_give_new_batches():
    seeded, unseeded = (PoissonSampler(1000, batch_size=100, steps=2, seed=seed) for seed in (0, None))
    assert list(seeded) != list(seeded)
    assert list(copy.deepcopy(unseeded)) != list(unseeded)


def test_as_a_loaders_batch_sampler():
    sampler, twin = (PoissonSampler(20, batch_size=1, steps=30, seed=0) for _ in range(2))
    loader = DataLoader(range(20), batch_sampler=sampler, collate_fn=list)
    assert (len(loader), sampler.sample_rate) == (30, 0.05)
    assert [] in (batches := list(loader))
    assert batches == list(twin)


@pytest.mark.parametrize(
    ("size", "options", "words"),
    [
        (0, {}, "dataset_size must be an integer of at least 1"),
        (5, {"batch_size": 6}, "only 5 records"),
        (5, {"batch_size": 0.5}, "batch_size must be an integer"),
        (5, {"steps": 0}, "steps must be"),
        (5, {"seed": "0"}, "seed must be an integer"),
    ],
)
def test_bad_arguments(size, options, words):
    with pytest.raises(psg.PsgError, match=words):
        PoissonSampler(size, **{"batch_size": 1, "steps": 1} | options)

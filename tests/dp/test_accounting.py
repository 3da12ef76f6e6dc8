"""Epsilon against the exact Gaussian formula, dp-accounting's own accountant and Opacus's PRV accountant."""

import math
import sys

import dp_accounting
import pytest
from opacus.accountants import PRVAccountant
from scipy import optimize, stats

import psg
from psg.dp import Accountant, calibrate
from tests.dp.harness import make, train


def epsilon(rate, multiplier, steps, delta=1e-5):
    accountant = Accountant()
    accountant.step(sample_rate=rate, noise_multiplier=multiplier, steps=steps)
    return accountant.epsilon(delta)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("multiplier", [0.8, 1.5, 4.0])
@pytest.mark.parametrize(
    ("rate", "steps", "delta"),
    [(1e-4, 20_000, 1e-7), (0.002, 5000, 1e-6), (0.01, 1, 1e-5), (0.034, 1172, 1e-5), (0.3, 40, 1e-3)],
)
def test_within_the_stated_error_of_opacus(rate, multiplier, steps, delta):
    theirs = PRVAccountant()
    theirs.history = [(multiplier, rate, steps)]
    low, _, high = theirs._get_dprv(0.01, delta / 1000).compute_epsilon(delta, delta / 1000, 0.01)
    assert high == theirs.get_epsilon(delta, eps_error=0.01)
    assert low <= epsilon(rate, multiplier, steps, delta) <= high


@pytest.mark.parametrize(("multiplier", "steps"), [(0.05, 1), (0.5, 100), (1.0, 1), (30.0, 1000), (5000.0, 10)])
def test_full_batches_are_one_gaussian(multiplier, steps):
    mu = math.sqrt(steps) / multiplier

    def excess(e):
        return stats.norm.cdf(mu / 2 - e / mu) - math.exp(e + stats.norm.logcdf(-mu / 2 - e / mu)) - 1e-5

    exact = optimize.brentq(excess, 0, 1000, xtol=1e-12)
    assert exact <= epsilon(1, multiplier, steps) <= 1.01 * exact


def test_mixed_steps_equal_the_librarys_accountant():
    ours, theirs = Accountant(), dp_accounting.pld.PLDAccountant()
    for rate, multiplier, steps in [(0.01, 1.1, 300), (0.05, 2.0, 50), (0.01, 1.1, 200)]:
        ours.step(sample_rate=rate, noise_multiplier=multiplier, steps=steps)
        theirs.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier)), steps)
        assert ours.epsilon(1e-6) == pytest.approx(theirs.get_epsilon(1e-6), rel=1e-6)


def test_the_ends():
    assert (Accountant().epsilon(1e-5), epsilon(0.1, 0, 0), epsilon(0.1, 0, 1)) == (0, 0, math.inf)
    assert epsilon(0.1, 1e-9, 10) == epsilon(1, 0.002, 10**7) == math.inf
    assert 1e4 < epsilon(0.1, 0.01, 1000) < math.inf
    assert epsilon(1e-9, 1e200, 10) == 0


@pytest.mark.parametrize(("target", "rate", "steps"), [(0.02, 0.01, 100), (3, 0.034, 1172), (50, 1.0, 3), (1, 0.02, 1)])
def test_calibration_spends_the_target_and_no_more(target, rate, steps):
    multiplier = calibrate(target_epsilon=target, delta=1e-5, sample_rate=rate, steps=steps)
    assert epsilon(rate, multiplier, steps) <= target < epsilon(rate, multiplier * 0.9995, steps)


def test_a_run_counts_its_steps():
    dp = make(noise_multiplier=None, target_epsilon=2, steps=None, epochs=0.9)
    assert (dp.steps, dp.epsilon()) == (5, 0)
    train(dp, 2)
    assert dp.epsilon() == epsilon(0.2, dp.noise_multiplier, 2)
    train(dp)
    assert 1.999 < dp.epsilon() <= 2


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    train(dp := make(), 1)  # which needs no accountant
    for call in (dp.epsilon, lambda: make(noise_multiplier=None, target_epsilon=1)):
        with pytest.raises(ImportError, match=r'needs dp-accounting.*pip install "\.\[dp\]"') as caught:
            call()
        assert isinstance(caught.value, psg.PsgError)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: epsilon(0, 1, 1), "sample_rate must be"),
        (lambda: epsilon(1.1, 1, 1), "sample_rate must be a number above 0 and at most 1"),
        (lambda: epsilon(0.1, -1, 1), "noise_multiplier must be"),
        (lambda: epsilon(0.1, 1, -1), "steps must be"),
        (lambda: epsilon(0.1, 1, 1, 1), "delta must be a number above 0 and below 1"),
        (lambda: epsilon(0.1, 1, 1, 1e-20), "cannot resolve"),
        (lambda: calibrate(target_epsilon=1e-12, delta=1e-12, sample_rate=1, steps=100), "no noise is enough"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(psg.PsgError, match=words):
        call()

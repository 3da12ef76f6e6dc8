"""The check against the loop passes rounding, and catches wrong answers in every dtype."""

from functools import cache

import pytest
import torch

from bench.checking import TOLERANCE, Reference
from bench.config import load_config
from bench.contenders import CONTENDERS, plain_step
from bench.names import CLIPPED, DP_STEP, LOOP, NORMS, PER_SAMPLE
from bench.workloads import allow_tf32, build
from tests.bench.harness import TOY

pytestmark = pytest.mark.usefixtures("tf32_restored")


@cache
def case(name, dtype, job):
    workload = build(name, load_config(TOY))
    return Reference(workload, dtype), CONTENDERS[LOOP].jobs[job](workload.in_dtype(dtype))()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda grad: grad.roll(1, dims=0), "0.bias of sample"),
        (lambda grad: grad * 1.01, "relative error of 0.009"),
        (lambda grad: grad.index_fill(0, torch.tensor(1), torch.nan), "sample 1 has a relative error of inf"),
        (lambda grad: grad.sum(0), "0.bias has shape (16,), not (3, 16)"),
        (lambda grad: None, "no gradient for 0.bias"),
    ],
)
def test_check_finds_a_wrong_answer(spoil, words):
    reference, grads = case("cnn", "float32", PER_SAMPLE)
    assert (reference.tolerance, reference.mismatch(PER_SAMPLE, grads)) == (TOLERANCE, None)
    assert words in reference.mismatch(PER_SAMPLE, {**grads, "0.bias": spoil(grads["0.bias"])})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["cnn", "gpt2"])
@pytest.mark.parametrize("job", [PER_SAMPLE, CLIPPED, DP_STEP])
def test_wrong_gradients_are_caught(name, dtype, job):
    reference, grads = case(name, dtype, job)
    first = next(iter(grads))
    assert reference.mismatch(job, grads) is None
    for factor in (0, -1, 2):
        assert first in reference.mismatch(job, {**grads, first: factor * grads[first]})
    assert reference.mismatch(job, {key: 1.25 * grad for key, grad in grads.items()})
    assert reference.mismatch(job, {key: grad.roll(1, 0) for key, grad in grads.items()})


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.002), ("bfloat16", 1.05)])
def test_wrong_norms_are_caught(dtype, factor):
    reference, norms = case("gpt2", dtype, NORMS)
    assert reference.mismatch(NORMS, norms) is None
    assert "the norm of sample" in reference.mismatch(NORMS, factor * norms)
    assert "sample 1 has" in reference.mismatch(NORMS, norms.index_fill(0, torch.tensor(1), torch.nan))
    assert "shape (3, 1)" in reference.mismatch(NORMS, norms[:, None])


def test_a_sum_without_clipping_is_found_wrong():
    assert "in the sum" in case("cnn", "float32", CLIPPED)[0].mismatch(
        CLIPPED, plain_step(build("cnn", load_config(TOY)))()
    )


def test_the_reference_is_in_true_fp32_and_the_contenders_are_not():
    workload, seen = build("cnn", load_config(TOY)), []
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    workload.model.register_forward_hook(
        lambda _, args, out: seen.append((len(out), out.dtype, *(s.fp32_precision == "tf32" for s in settings)))
    )
    allow_tf32("tf32")
    Reference(workload, "tf32")
    Reference(workload, "bfloat16")
    loop = [(1, torch.float32, False, False)] * 3
    assert seen == [*loop, (3, torch.float32, True, True), *loop, (3, torch.bfloat16, False, False)]

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from psg_kernels import norm, norm_triton
from tests.kernels.harness import (
    DTYPES,
    INPUT_LAYOUTS,
    LAYOUTS,
    assert_sum,
    exact,
    far_apart,
    gaps_untouched,
    output,
    random,
    recorded_launches,
)


def run(g, x, mean, rstd, dweight, dbias):
    with recorded_launches() as names, gaps_untouched(dweight), gaps_untouched(dbias):
        norm_triton.affine_grads(g, x, mean, rstd, dweight, dbias)
    assert names == (["affine_grads_kernel"] if g.numel() else [])

    g, x, mean, rstd = (None if t is None else exact(t) for t in (g, x, mean, rstd))
    group = torch.arange(g.shape[2]) * rstd.shape[2] // max(g.shape[2], 1)
    weight_terms = g * (x if mean is None else x - mean[:, :, group, None]) * rstd[:, :, group, None]
    from_twin = exact(dweight).fill_(torch.nan), exact(dbias).fill_(torch.nan)
    norm.affine_grads(g, x, mean, rstd, *from_twin)
    for result, terms, twin_result in zip((dweight, dbias), (weight_terms, g), from_twin, strict=True):
        assert_sum(result, terms.sum((1, 3)), terms.abs().sum((1, 3)))
        assert_sum(result, twin_result, terms.abs().sum((1, 3)))


def check(shape, G, centred=True, dtypes=(torch.float32,) * 6, layouts=("contiguous",) * 6):
    B, N, C, _ = shape
    shapes = (shape, shape, (B, N, G), (B, N, G))
    g, x, mean, rstd = map(random, shapes, dtypes, layouts)
    run(g, x, mean if centred else None, rstd, *map(output, [(B, C)] * 2, dtypes[4:], layouts[4:]))


NORMS = {
    "layer": ((2, 37, 70, 1), 1, True),
    "rms": ((2, 37, 70, 1), 1, False),
    "group": ((2, 2, 36, 70), 3, True),
    "group_of_rows": ((2, 37, 70, 1), 7, True),
    "group_of_short_rows": ((2, 37, 6, 2), 2, True),
    "instance": ((2, 1, 11, 600), 11, True),
    "one_token": ((2, 1, 70, 1), 1, True),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    check(*NORMS[name])


@pytest.mark.parametrize("name", NORMS)
def test_norms_over_several_tiles(gpu_tiles, name):
    check(*NORMS[name])


def test_running_statistics():
    mean, rstd = (random((5,)).expand(3, 2, 5) for _ in range(2))
    run(random((3, 2, 5, 7)), random((3, 2, 5, 7)), mean, rstd, output((3, 5)), output((3, 5)))


def test_a_large_mean_does_not_cancel():
    x, mean = random((2, 1, 4, 50)) + 1e4, random((2, 1, 2)) + 1e4
    run(random(x.shape), x, mean, random((2, 1, 2)), output((2, 4)), output((2, 4)))


@pytest.mark.parametrize("shift", range(3))
@pytest.mark.parametrize("step", range(2))
def test_dtypes(shift, step):
    check((2, 3, 6, 5), 2, dtypes=[DTYPES[(shift + step * i) % 3] for i in range(6)])


@pytest.mark.parametrize("layout", INPUT_LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 6, 8, 1), (2, 2, 8, 12)], ids=str)
def test_layouts(shape, layout):
    check(shape, 2, layouts=[layout] * 4 + [layout if layout in LAYOUTS else "contiguous"] * 2)


def test_split_reductions(gpu_tiles, split_reductions):
    dtypes, layouts = [torch.bfloat16] * 5 + [torch.float32], ["contiguous"] * 4 + ["sliced"] * 2
    check((2, 1030, 40, 1), 1, dtypes=dtypes, layouts=layouts)
    check((1, 11, 4, 131), 2)
    assert split_reductions == [2] * 4


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("axis", range(4))
def test_short_axes(axis, length):
    shape = [2, 3, 4, 5]
    shape[axis] = length
    check(shape, 1)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_int32(axis):
    x = far_apart(random((3, 3, 3, 3), torch.half), axis)
    statistics = far_apart(random((3, 3, 3), torch.half), axis % 3)
    run(x, x, statistics, statistics, far_apart(output((3, 3), torch.half), axis % 2), output((3, 3)))


def test_a_bad_sample_stays_alone():
    inputs, outputs = (
        [random(shape) for shape in [(3, 5, 4, 1)] * 2 + [(3, 5, 1)] * 2],
        [output((3, 4)), output((3, 4))],
    )
    for x in inputs:
        x[1] = torch.nan
    norm_triton.affine_grads(*inputs, *outputs)
    for result in outputs:
        assert result[1].isnan().all() and result[::2].isfinite().all()


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 4), st.integers(1, 5), st.integers(1, 20)),
    centred=st.booleans(),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 6),
    layouts=st.tuples(*[st.sampled_from(INPUT_LAYOUTS)] * 4, *[st.sampled_from(LAYOUTS)] * 2),
)
def test_random_cases(sizes, centred, dtypes, layouts):
    B, N, G, group_size, S = sizes
    check((B, N, G * group_size, S), G, centred, dtypes, layouts)

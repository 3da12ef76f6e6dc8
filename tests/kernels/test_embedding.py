import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from psg_kernels import embedding, embedding_triton
from tests.kernels.harness import (
    DEVICE,
    DTYPE_PAIRS,
    INPUT_LAYOUTS,
    LAYOUTS,
    check_sum,
    far_apart,
    laid_out,
    output,
    random,
)


def run(ids, g, out, padding_idx=None, accumulate=False):
    def oracle(ids, g, padding_idx):
        one_hot = ids[:, None, :] == torch.arange(out.shape[1])[:, None]
        if padding_idx is not None:
            one_hot[:, padding_idx] = False
        return one_hot.double() @ g

    launchers = embedding_triton.scatter_rows, embedding.scatter_rows
    names = check_sum(*launchers, oracle, (ids, g), out, accumulate, padding_idx=padding_idx)
    assert names == (["scatter_rows_kernel"] if g.numel() else [])


def check(ids, V, d, padding_idx=None, dtypes=(torch.float32,) * 2, layouts=("contiguous",) * 3, accumulate=False):
    g, out = random((*ids.shape, d), dtypes[0], layouts[1]), output((len(ids), V, d), dtypes[1], layouts[2], accumulate)
    run(laid_out(ids, layouts[0]), g, out, padding_idx, accumulate)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
def test_dtypes(dtypes, accumulate):
    check(torch.randint(7, (2, 13)), 9, 5, dtypes=dtypes, accumulate=accumulate)


@pytest.mark.parametrize("layout", INPUT_LAYOUTS)
def test_layouts(layout):
    ids = torch.randint(5, (2, 6), dtype=torch.int32)
    check(ids, 6, 8, layouts=(layout, layout, layout if layout in LAYOUTS else "contiguous"))


@pytest.mark.parametrize("padding_idx", [None, 0, 1])
@pytest.mark.parametrize("runs", [[50], [16, 16, 1], [15, 2, 15], [3, 45, 2], [17, 31], [1] * 35], ids=str)
def test_runs_across_blocks(gpu_tiles, runs, padding_idx):
    ids = torch.arange(len(runs)).repeat_interleave(torch.tensor(runs))
    check(ids[None, torch.randperm(len(ids))], 36, 3, padding_idx, accumulate=True)


def test_a_run_stops_at_the_end_of_its_sample(gpu_tiles):
    check(torch.ones(2, 16, dtype=torch.int64), 3, 131)


def test_repeats_are_rounded_once():
    # Added one at a time in bf16, the sum would stop at 256.
    ids, g = torch.zeros(1, 300, dtype=torch.int64, device=DEVICE), random((1, 300, 2), torch.bfloat16).fill_(1)
    run(ids, g, output((1, 1, 2), torch.bfloat16))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 0, 0, 5), (2, 3, 4, 0), (1, 1, 1, 1)], ids=str)
def test_short_axes(shape, accumulate):
    B, T, V, d = shape
    check(torch.randint(max(V, 1), (B, T)), V, d, accumulate=accumulate)


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_int32(axis):
    ids = torch.tensor([[2, 0, 2]] * 3, dtype=torch.int32, device=DEVICE)
    run(ids, far_apart(random((3, 3, 3), torch.half), axis), far_apart(output((3, 3, 3), torch.half), axis))


def test_a_bad_token_stays_in_its_row(gpu_tiles):
    ids, g, out = (torch.arange(40, device=DEVICE) % 4).expand(2, 40), random((2, 40, 3)), output((2, 4, 3))
    g[0, 37], g[:, 0] = torch.nan, torch.inf
    embedding_triton.scatter_rows(ids, g, out, padding_idx=0, accumulate=False)
    assert out.isfinite().all(2).tolist() == [[True, False, True, True], [True] * 4]


def test_accumulating_touches_only_the_rows_named():
    ids, out = torch.tensor([[1, 3, 1]], device=DEVICE), output((1, 5, 2)).fill_(-0.0)
    embedding_triton.scatter_rows(ids, random((1, 3, 2)).abs(), out, padding_idx=3, accumulate=True)
    # Adding zero to a row would clear its sign.
    assert out.signbit().all(2).tolist() == [[True, False, True, True, True]]


def test_ids_outside_the_table_write_nothing():
    ids, out = torch.tensor([[-2, -1, 1, 3], [3, 9, 1, -1]], device=DEVICE), output((2, 3, 1))
    embedding_triton.scatter_rows(ids, random((2, 4, 1)).fill_(1), out, padding_idx=None, accumulate=False)
    assert out[..., 0].tolist() == [[0, 1, 0]] * 2


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 50), st.integers(1, 20), st.integers(1, 9)),
    padding_idx=st.sampled_from([None, 0]),
    dtypes=st.sampled_from(DTYPE_PAIRS),
    layouts=st.tuples(st.sampled_from(INPUT_LAYOUTS), st.sampled_from(INPUT_LAYOUTS), st.sampled_from(LAYOUTS)),
    accumulate=st.booleans(),
)
def test_random_cases(sizes, padding_idx, dtypes, layouts, accumulate):
    B, T, V, d = sizes
    check(torch.randint(V, (B, T)), V, d, padding_idx, dtypes, layouts, accumulate)

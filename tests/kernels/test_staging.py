"""Which operands the per-sample kernels copy before they multiply."""

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.test_conv import GEMM, Axis, check
from tests.kernels.test_linear import check_outer


@pytest.mark.parametrize(
    ("p", "d", "layout", "copies"),
    [
        (67, 64, "contiguous", [(67, 128)]),
        (66, 131, "contiguous", [(131, 192)]),
        (64, 72, "reversed", [(64, 64), (72, 72)]),
        (67, 8, "contiguous", []),
        (67, 65, "expanded_last", []),
    ],
)
def test_rows_that_would_be_loaded_2_bytes_at_a_time_are_copied(gpu_tiles, staged, p, d, layout, copies):
    check_outer(2, 17, p, d, (torch.bfloat16, torch.float32), (layout, layout, "sliced"))
    assert staged == copies


@pytest.mark.parametrize(("width", "copies"), [(22, []), (23, [(128, 128), (16, 16)]), (24, [(16, 16)])])
def test_a_large_channels_first_image_is_copied(staged, width, copies):
    axes = [Axis(23, 23, 3, 1, 1), Axis(width, width, 3, 1, 1)]
    assert check(16, 128, axes, 2, dtypes=(torch.bfloat16, torch.float32)) == [GEMM]
    assert staged == copies

"""Max pooling finds torch's own places, ties and NaNs included."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import psg
from psg.rules import pooling
from tests.oracle import check, probed, randn, stacked


def graph_of(tensor):
    node, names = tensor.grad_fn, []
    while node:
        names.append(node.name())
        node = node.next_functions[0][0] if node.next_functions else None
    return names


@st.composite
def windows(draw):
    kernel = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    stride = draw(st.sampled_from([None, 1, 2, (3, 1)]))
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    return kernel, stride, padding, 1, draw(st.booleans())


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    window=windows(),
    rows=st.sampled_from([(), (1,), (2,)]),
    image=st.tuples(st.sampled_from([8, 13, 16, 35]), st.integers(4, 7), st.integers(4, 7)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    values=st.sampled_from([(0, 1, 2, 3), (0,), (-torch.inf,), (0, 1, torch.nan, torch.inf, -torch.inf)]),
    op=st.sampled_from([F.max_pool2d, torch.max_pool2d]),
)
def test_values_gradients_and_layout_are_torchs(window, rows, image, dtype, values, op):
    torch.manual_seed(0)
    x = torch.tensor(values, dtype=dtype)[torch.randint(len(values), (3, *rows, *image))].requires_grad_()

    def pool(x):
        return op(x, window[0], window[1] or [], *window[2:])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling, "_LEAST_VALUES", 1)
        found, expected = psg.vmap(pool)(x), stacked(pool, x)
    assert "GatherBackward0" in graph_of(found)
    assert found.is_contiguous()
    assert found._base is None
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    slopes = torch.randint_like(expected, 9)
    assert torch.equal(*(torch.autograd.grad(output, x, slopes)[0] for output in (found, expected)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", [{}, {"stride": 1}, {"dilation": 2}, {"padding": 1, "ceil_mode": True}])
def test_in_a_model_at_full_size(options, layout):
    layers = nn.Conv2d(2, 16, 3), nn.ReLU(), nn.MaxPool2d(3, **options), nn.ReLU(inplace=True), nn.Conv2d(16, 1, 1)
    check(nn.Sequential(*layers).double().to(memory_format=layout), (randn(5, 2, 34, 34),), probed, "rule")


def test_with_indices_and_under_a_gradient_penalty():
    def loss(model, sample):
        hidden = model(x := sample[0].requires_grad_()).tanh()
        (slope,) = torch.autograd.grad(F.max_pool2d(hidden, 2, 1).square().sum(), x, create_graph=True)
        return slope.square().sum() + F.max_unpool2d(*F.max_pool2d(hidden, 2, return_indices=True), 2).sum()

    check(nn.Conv2d(2, 16, 3).double(), (randn(5, 2, 34, 34),), loss)

"""A term of a view's gradient, as a term of the gradient of what it views."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from psg.factors import Outer
from psg.factors._block import Block, located
from psg.factors._placement import placed
from tests.factors.harness import DEVICE, at, bias, dense, kinds_for, materialised, outer, patches, rows, scale


def numbered(*shape):
    """Each value is its own address."""
    return torch.arange(math.prod(shape), device=DEVICE).view(shape)


def positions(view, base):
    """Where each entry of `view` is in the row-major `base`."""
    table = torch.zeros(int(base.max()) + 1, dtype=torch.long, device=DEVICE)
    table[base.flatten()] = torch.arange(base.numel(), device=DEVICE)
    return table[view]


def assert_placed(found, made, view, base):
    expected = made.value.new_zeros(2, base.numel())
    expected.index_add_(1, positions(view, base).flatten(), made.value.reshape(2, -1))
    torch.testing.assert_close(materialised([found], (2, *base.shape)).reshape(2, -1), expected, rtol=0, atol=1e-12)


def is_range(places):
    return bool((places.flatten().diff() == 1).all())


def another_view(data, tensor):
    axes = st.integers(0, max(0, tensor.ndim - 1))
    ways = ["slice", "slice", "permute", "permute", "select", "reshape", "step", "unsqueeze", "expand", "unfold"]
    way = data.draw(st.sampled_from(ways)) if tensor.ndim else "unsqueeze"
    if way == "unsqueeze":
        return tensor.unsqueeze(data.draw(axes))
    if way == "permute":
        return tensor.permute(data.draw(st.permutations(range(tensor.ndim))))
    if way == "expand":
        return tensor.expand(2, *tensor.shape)
    if way == "reshape":
        first = data.draw(st.sampled_from([n for n in range(1, tensor.numel() + 1) if tensor.numel() % n == 0]))
        result = tensor.reshape(data.draw(st.sampled_from([(-1,), (first, -1), (first, -1, 1)])))
        return result if result.data_ptr() == tensor.data_ptr() else tensor
    axis = data.draw(st.just(0) | axes)
    start = data.draw(st.integers(0, tensor.shape[axis] - 1))
    length = data.draw(st.integers(1, tensor.shape[axis] - start))
    if way == "step":
        return tensor[(*[slice(None)] * axis, slice(start, None, 2))]
    if way == "unfold":
        return tensor.unfold(axis, length, data.draw(st.integers(1, 2)))
    return tensor.select(axis, start) if way == "select" else tensor.narrow(axis, start, length)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_chain_of_views(data):
    torch.manual_seed(0)
    chain = [numbered(*data.draw(st.sampled_from([(4, 6), (4, 4), (3, 4, 2), (2, 2, 2), (12,), (3, 1, 4)])))]
    for _ in range(data.draw(st.integers(1, 4))):
        chain.append(another_view(data, chain[-1]))
    view = chain[-1]
    for kind in kinds_for(view.shape):
        made = kind(2, view.shape, torch.float64)
        stepwise, previous = made.term, view
        for base in chain[-2::-1]:
            found = placed(made.term, view, base)
            stepwise, previous = None if stepwise is None else placed(stepwise, previous, base), base
            for each in (found, stepwise):
                if each is not None:
                    assert_placed(each, made, view, base)
            if base.is_contiguous():
                places = positions(view, base)
                fits = is_range(places.flatten().sort().values if kind is dense else places)
                assert found is not None or not (fits or (kind is outer and is_range(places.T)))


@pytest.mark.parametrize("kind", [outer, rows])
def test_any_slice_of_a_matrix_stays_a_factor(kind):
    torch.manual_seed(0)
    cuts = [slice(None), slice(2, 7), slice(1, None, 2), slice(3, None, 4)]
    for base, first, second in itertools.product([numbered(8, 9), numbered(9, 8).T, numbered(2, 8, 9)], cuts, cuts):
        view = (base if base.ndim == 2 else base[1])[first, second]
        for each in (view, view.T) if kind is outer else (view,):
            made = kind(2, each.shape, torch.float64)
            found = placed(made.term, each, base)
            assert type(located(found)[0]) is type(made.term)
            assert_placed(found, made, each, base)


def test_an_expanded_axis_is_not_added_up_in_16_bits():
    base, values = numbered(1, 2), torch.tensor([[[256, 1, 1, 1]]], dtype=torch.bfloat16, device=DEVICE)
    for term in (Outer(values, torch.ones_like(values[..., :2])), values.mT.expand(1, 4, 2)):
        assert materialised([placed(term, base.expand(4, 2), base)], (1, 1, 2)).tolist() == [[[259, 259]]]


@pytest.mark.parametrize(
    ("base", "view", "kind", "result"),
    [
        (numbered(4, 6), lambda w: w.T, outer, Outer),
        (numbered(1, 6), lambda w: w.T, outer, Outer),
        (numbered(4, 4), lambda w: w.T, dense, torch.Tensor),
        (numbered(4, 6), lambda w: w.view(2, 12), dense, torch.Tensor),
        (numbered(4, 6), lambda w: w.view(4, 2, 3), patches, Block),
        (numbered(6, 4), lambda w: w[2:4].T, outer, Block),
        (numbered(3, 4, 5), lambda w: w[1].T, outer, Block),
        (numbered(6, 4), lambda w: w[2:], rows, Block),
        (numbered(12), lambda w: w.chunk(3)[1], bias, Block),
        (numbered(4, 6).T, lambda w: w[1:3], outer, Block),
        (numbered(4, 6).T, lambda w: w.T, outer, Outer),
        (numbered(4, 3, 2).mT, lambda w: w[1:3], patches, Block),
        (numbered(4, 6)[:, :3], lambda w: w[1:], outer, Block),
        (numbered(4, 6).T, lambda w: w.T[1:3], outer, Outer),
        (numbered(4, 6), lambda w: w[:, :3], outer, Outer),
        (numbered(4, 6), lambda w: w[1:, :3], rows, Block),
        (numbered(1, 6), lambda w: w.expand(2, 6), outer, Outer),
        (numbered(6), lambda w: w.expand(2, 6), outer, Block),
        (numbered(4, 6), lambda w: w.T.expand(2, 6, 4), dense, torch.Tensor),
        (numbered(6), lambda w: w.expand(2, 6), rows, None),
        (numbered(4, 6), lambda w: w[:2, :3], outer, None),  # two tokens outweigh two dense rows
        (numbered(24), lambda w: w.unfold(0, 6, 2), outer, None),
        (numbered(4, 4), lambda w: w.T, rows, None),
        (numbered(4, 4), lambda w: w.T, scale, None),
        (numbered(4, 6), lambda w: w[::2], dense, None),
        (numbered(1).expand(3, 3), lambda w: w.T, outer, None),
    ],
)
def test_known_views(base, view, kind, result):
    made = kind(2, view(base).shape, torch.float64)
    found = placed(made.term, view(base), base)
    assert type(found) is (result or type(None))
    if result:
        assert_placed(found, made, view(base), base)


def test_a_term_of_the_same_layout_is_left_alone():
    term, base = outer(2, (4, 4), torch.float64).term, numbered(4, 4).T
    assert placed(term, base[:], base) is term


def test_a_block_of_a_transposed_view():
    base = numbered(3, 4, 5)
    made = at(outer(2, (5, 4), torch.float64), 20, (3, 5, 4))
    assert_placed(placed(made.term, base.mT, base), made, base.mT, base)


def test_an_empty_view_gives_zeros():
    base = numbered(4, 6)
    assert not materialised([placed(outer(2, (0, 6), torch.float64).term, base[4:], base)], (2, 4, 6)).any()


def test_views_that_change_the_values_or_leave_the_base_are_declined():
    base, term = torch.zeros(6, dtype=torch.complex64), torch.zeros(2, 3)
    for view in (base[:3].conj(), base[:3].real, base[2:5], base.view(torch.float64)[:3]):
        assert placed(term, view, base[:3]) is None
    assert placed(term, base[:3], base[1:4]) is None

"""The weighted sum over samples of products (see product.py), as one matmul, in plain torch."""

from torch import Tensor

from psg_kernels._blocks import pieces, wide
from psg_kernels._live import live_tokens
from psg_kernels._precision import full_precision
from psg_kernels._weights import are_plain, scaled, selected
from psg_kernels.product import Window, copied_values, matrices, sizes


def product_sum(g: Tensor, x: Tensor, weights: Tensor, total: Tensor, *, window: Window, accumulate: bool) -> None:
    """`total (+)= sum over b of weights[b] * gradient[b]`, for a contiguous total [Cout, Cin / groups * taps].

    Where a weight is zero, g and x may hold anything. Tokens of different samples meet in one accumulator, so a sample
    whose tokens cancel belongs in `tiles.reduce`.
    """
    if (live := live_tokens(g, x)) is not None and live.any():
        # Each token that is left counts as a sample of its own.
        samples, places = live.nonzero(as_tuple=True)
        g, x, weights = _gather(g, samples, places), _gather(x, samples, places), weights[samples]
    (tokens, p, d), groups, dtype = sizes(g, x, window), window.groups, wide(g.dtype)
    scale_g, plain = g.numel() <= x.numel(), are_plain(weights)
    copied = copied_values(g, x, window) + groups * tokens * (min(p, d) if plain else p + d)
    # Each piece passes over the total, so a piece is as large as that at least.
    for piece, (some_g, some_x, chosen) in enumerate(pieces(copied, g, x, weights, at_least=groups * p * d)):
        small, large = (some_g, some_x) if scale_g else (some_x, some_g)
        small, large = scaled(small, chosen, dtype, plain), large.to(dtype)
        large = large if plain else selected(large, chosen)
        left, right = matrices(*((small, large) if scale_g else (large, small)), window)
        left, right = _by_group(left, groups).to(total.dtype), _by_group(right, groups).to(total.dtype)
        beta = int(accumulate or piece > 0)
        with full_precision:
            if groups == 1:
                total.addmm_(left.T, right, beta=beta)
            else:
                total.view(groups, p, d).baddbmm_(left.mT, right, beta=beta)


def _gather(tensor: Tensor, samples: Tensor, places: Tensor) -> Tensor:
    return tensor.flatten(0, 1).index_select(0, samples * tensor.shape[1] + places)[:, None]


def _by_group(matrix: Tensor, groups: int) -> Tensor:
    """[B * T, n] or [groups, B * T, n] from [B * groups, T, n]."""
    if groups == 1:
        return matrix.flatten(0, 1)
    return matrix.unflatten(0, (-1, groups)).transpose(0, 1).flatten(1, 2)

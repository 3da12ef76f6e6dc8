"""Squared norms of products (see product.py) from the inner products of their tokens, in plain torch.

Such a sum cancels where tokens do. So each function also gives the sum's *mass*: that of its terms' absolute values,
which the rounding error is proportional to.
"""

import torch
from torch import Tensor

from psg_kernels._blocks import blocks, wide
from psg_kernels._precision import full_precision
from psg_kernels.product import Window, copied_values, matrices, sizes

# A mass gains this share of what underflow could have multiplied, which makes it large beside a sum that lost terms.
UNDERFLOW = {torch.float32: 1e-28, torch.float64: 1e-295}


def square_norms(g: Tensor, x: Tensor, out: Tensor, *, window: Window) -> None:
    """`out[b] = (squared norm, mass)` for out [B, 2]. The squared norm is `sum((g g^T) * (x x^T))` over token pairs."""
    tokens, groups = sizes(g, x, window)[0], window.groups
    for rows in blocks(g, copied_values(g, x, window) + 2 * groups * tokens**2):
        left, right = matrices(g[rows], x[rows], window)
        grams = left.new_empty(2, len(left), tokens, tokens)
        with full_precision:
            for matrix, gram in zip((left, right), grams, strict=True):
                _gram(matrix, gram)
        traces = grams.diagonal(0, 2, 3).reshape(2, -1, groups * tokens).sum((0, 2), dtype=out.dtype)
        terms = grams[0].mul_(grams[1]).view(len(traces), -1)
        squares, mass = out[rows].unbind(1)
        squares.copy_(terms.sum(1))
        torch.add(terms.abs_().sum(1), traces.add_(1), alpha=tokens * UNDERFLOW[left.dtype], out=mass)


def _gram(matrix: Tensor, out: Tensor) -> None:
    if matrix.shape[1] == 1:
        torch.sum(matrix.square(), 2, keepdim=True, out=out)
    else:
        torch.bmm(matrix, matrix.mT, out=out)


def cross_terms(g: Tensor, x: Tensor, ids: Tensor, rows: Tensor, out: Tensor) -> None:
    """`out[b] = (inner product, mass)` of `g[b].T @ x[b]` and a table with `rows[b]` [S, d] added at `ids[b]` [S]."""
    tokens, dtype = g.shape[1], wide(torch.promote_types(x.dtype, rows.dtype))
    for block in blocks(g, tokens * (2 * ids.shape[1] + x.shape[2])):
        with full_precision:
            terms = torch.bmm(x[block].to(dtype), rows[block].to(dtype).mT)
        terms = terms.mul_(g[block].gather(2, ids[block, None].long().expand(-1, tokens, -1))).flatten(1)
        out[block, 0] = terms.sum(1)
        out[block, 1] = terms.abs_().sum(1)

"""Embedding lookups. A sparse embedding's per-sample gradient is dense, like any other."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from psg.factors import Rows
from psg.rules._common import Dims, batched
from psg.transforms.registry import VmapInfo, register_vmap
from psg.transforms.weights import attach_factors, shared_weight


@register_vmap(F.embedding)
def embedding(
    info: VmapInfo,
    in_dims: Dims,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    table = shared_weight(weight)
    if table is None or max_norm is not None:
        return NotImplemented
    ids, num_rows = batched(info, in_dims[0], input), table.shape[0]

    def factors(grad: Tensor, ids: Tensor) -> tuple[Rows]:
        if scale_grad_by_freq:
            flat = ids.reshape(len(ids), -1).long()
            counts = flat.new_zeros(len(ids), num_rows).scatter_add_(1, flat, torch.ones_like(flat)).gather(1, flat)
            grad = grad / counts.view(*ids.shape, 1)
        return (Rows(ids, grad, num_rows, padding_idx),)

    return attach_factors(F.embedding(ids, table, padding_idx), (weight,), factors, ids), 0


@register_vmap(torch.embedding)
def raw_embedding(
    info: VmapInfo,
    in_dims: Dims,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    dims = (in_dims[1], in_dims[0], None, None, None, None)
    return embedding(
        info, dims, indices, weight, None if padding_idx < 0 else padding_idx, None, 2.0, scale_grad_by_freq
    )

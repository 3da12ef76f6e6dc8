"""What the torch implementations share: bounded temporaries and wide accumulation."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

# Values in one temporary. A CPU wants it in cache; a GPU wants few launches.
_CPU_BLOCK = 1 << 20
_GPU_BLOCK = 1 << 26


def blocks(batch: Tensor, values_per_sample: int, at_least: int = 0) -> Iterator[slice]:
    """Slices of `batch`'s first axis, each small enough for a temporary of `values_per_sample` values a sample."""
    budget = max(at_least, _CPU_BLOCK if batch.is_cpu else _GPU_BLOCK)
    step = max(1, budget // max(1, values_per_sample))
    return (slice(start, start + step) for start in range(0, batch.shape[0], step))


def pieces(values_per_sample: int, *tensors: Tensor, at_least: int = 0) -> Iterable[tuple[Tensor, ...]]:
    """The tensors, cut as by `blocks`. Mostly there is one piece, which takes no views."""
    budget = max(at_least, _CPU_BLOCK if tensors[0].is_cpu else _GPU_BLOCK)
    if tensors[0].shape[0] * values_per_sample <= budget:
        return (tensors,)
    return (tuple(t[rows] for t in tensors) for rows in blocks(tensors[0], values_per_sample, at_least))


@functools.cache
def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are added up."""
    return torch.promote_types(dtype, torch.float32)


def widened(operand: Tensor, out: Tensor) -> Tensor:
    """On a CPU, a 16-bit operand in the dtype of a wider result, so that no product is rounded to 16 bits."""
    return operand.to(out.dtype) if operand.is_cpu and operand.itemsize < out.itemsize else operand


def store(out: Tensor, value: Tensor, accumulate: bool) -> None:
    if accumulate:
        out.add_(value)
    else:
        out.copy_(value)

"""From a term of a view's gradient to a term of the gradient of the tensor that it views."""

from typing import Any

from torch import Tensor

from psg.factors._outer import Outer


def placed(term: Any, view: Tensor, base: Tensor) -> Any:
    """`term` stands for [B, *view.shape], and the result for [B, *base.shape]. None if only a dense one would do."""
    if view.storage_offset() != base.storage_offset():
        return None
    if (view.shape, view.stride()) == (base.shape, base.stride()):
        return term
    if isinstance(term, Outer) and (view.shape[::-1], view.stride()[::-1]) == (base.shape, base.stride()):
        return Outer(*term._tensors[::-1])
    return None

"""`grad_norms`: measures each parameter's gradients as soon as the backward pass has all their terms."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from psg import _call
from psg._collector import Measurer
from psg._loss import LossFn
from psg.factors import _parts
from psg.factors._backend import Backend
from psg.transforms.job import Job


@overload
def grad_norms(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    per_parameter: Literal[False] = False,
    chunk_size: int | None = None,
    backend: str = "auto",
) -> Tensor: ...


@overload
def grad_norms(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    per_parameter: Literal[True],
    chunk_size: int | None = None,
    backend: str = "auto",
) -> dict[str, Tensor]: ...


def grad_norms(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    per_parameter: bool = False,
    chunk_size: int | None = None,
    backend: str = "auto",
) -> Tensor | dict[str, Tensor]:
    """The L2 norm of each sample's gradient, as `Tensor[B]`, or with `per_parameter` as `{name: Tensor[B]}`.

    The norms are exact, and the gradients are not stored. The other arguments are those of `per_sample_grads`.

    >>> import psg, torch
    >>> batch = torch.randn(8, 4), torch.randint(3, (8,))
    >>> psg.grad_norms(torch.nn.Linear(4, 3), batch).shape
    torch.Size([8])
    """
    job = _call.prepare(model, batch, loss_fn, chunk_size)
    sink = _Norms(job, Backend(backend, job.device))
    _call.run(job, sink)
    squares = sink.squares()
    if not per_parameter:
        return squares.sum(1).sqrt().to(sink.dtype)
    return dict(zip(job.parameters, squares.T.sqrt().to(sink.dtype).contiguous(), strict=True))


class _Norms(Measurer):
    eager = True

    def __init__(self, job: Job, backend: Backend) -> None:
        super().__init__(job, backend)
        self._by_pass: list[Tensor] = []

    def begin(self, rows: Sequence[int]) -> None:
        super().begin(rows)
        self._found: dict[str, Tensor] = {}

    def _take_part(self, part: _parts.Part) -> None:
        _parts.remove_doubt([part], part.squares, None, self.backend)
        self._found.update(zip(part.names, part.squares.unbind(1), strict=True))

    def _commit(self, losses: Tensor) -> None:
        unused = self.zeros(len(losses))
        self._by_pass.append(torch.stack([self._found.get(name, unused) for name in self.job.parameters], 1))

    def squares(self) -> Tensor:
        """[B, parameters]"""
        return self.in_order(self._by_pass or [self.zeros(0, len(self.job.parameters))])

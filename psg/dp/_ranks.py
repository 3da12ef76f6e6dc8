"""The processes of a run under `torch.distributed`. With one process, nothing here talks to any other."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from psg._errors import PsgRuntimeError

_BUCKET_BYTES = 1 << 25


class Ranks:
    """The default process group. All ranks call each method together."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        if not joined and "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise PsgRuntimeError(
                f"this is one of {os.environ['WORLD_SIZE']} processes, and each would train alone and spend the whole "
                "privacy budget. Call torch.distributed.init_process_group() before making the DPSGD."
            )

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self._model.parameters() if p.requires_grad), torch.device("cpu"))

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        # NCCL sends objects by way of the current device.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(values, value)
        return values

    def agree(self, step: int, *, failure: str | None = None, news: str | None = None) -> list[str | None]:
        """Every rank's news. If one has failed, the others raise, so that none waits and all can try again."""
        reports = [(step, failure, news)]
        if self.size > 1:
            status = torch.tensor([failure is not None or news is not None, step, -step], device=self.device)
            dist.all_reduce(status, dist.ReduceOp.MAX)
            unusual, latest, minus_earliest = status.tolist()
            reports = self.gather(reports[0]) if unusual or latest != -minus_earliest else reports * self.size
        for rank, (theirs, fault, _) in enumerate(reports if failure is None else ()):
            if fault:
                raise PsgRuntimeError(f"the step failed on rank {rank} ({fault}), so no rank took it")
            if theirs != step:
                raise PsgRuntimeError(
                    f"rank {self.rank} has taken {step} steps and rank {rank} {theirs}. Load the saved state on all."
                )
        return [report[2] for report in reports]

    def check_datasets(self, fingerprint: Callable[[], str | None]) -> None:
        if self.size > 1 and len(set(self.gather(fingerprint())) - {None}) > 1:
            raise PsgRuntimeError(
                "the ranks' datasets have one size but other records, or another order, so a record could be in a "
                "batch twice. Give all the same dataset: do not shard it, and split it with the same seed on all."
            )

    @torch.no_grad()
    def copy_first_model(self) -> None:
        """Gives all ranks the parameters and buffers of rank 0."""
        if self.size == 1:
            return
        tensors = (*self._model.parameters(), *self._model.buffers())
        for bucket in buckets(t for t in tensors if t.layout is torch.strided and t.numel()):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).to(self.device)
            dist.broadcast(flat.view(torch.uint8), 0)  # not every dtype can be sent
            for tensor, values in _unflattened(flat, bucket):
                if not torch.equal(tensor, values := values.to(tensor.device)):  # an expanded buffer takes no write
                    tensor.copy_(values)

    def sum(self, tensors: Iterable[Tensor], finish: Callable[[int, list[Tensor]], None]) -> None:
        """Sums the tensors over the ranks, in place, and applies `finish(number, tensors)` once to each bucket's sum.

        One rank finishes a bucket and sends it to the others. So they get the same bits, whatever their hardware.
        """
        groups = list(buckets(tensors))
        if self.size == 1:
            for number, group in enumerate(groups):
                finish(number, group)
            return
        flats = [_flattened(group) for group in groups]
        sums: list[Any] = [dist.reduce(_real(flat), n % self.size, async_op=True) for n, flat in enumerate(flats)]
        for number, (flat, work) in enumerate(zip(flats, sums, strict=True)):
            work.wait()
            if number % self.size == self.rank:
                finish(number, [flat])
        copies: list[Any] = [dist.broadcast(_real(flat), n % self.size, async_op=True) for n, flat in enumerate(flats)]
        for group, flat, work in zip(groups, flats, copies, strict=True):
            work.wait()
            for tensor, values in _unflattened(flat, group):
                if tensor.data_ptr() != values.data_ptr():
                    tensor.copy_(values)


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Neighbours of one dtype and device, up to a size. A tensor above that size is a bucket of its own."""
    bucket: list[Tensor] = []
    held = 0
    for tensor in tensors:
        alike = not bucket or (tensor.dtype, tensor.device) == (bucket[0].dtype, bucket[0].device)
        if bucket and not (alike and held + tensor.nbytes <= _BUCKET_BYTES):
            yield bucket
            bucket, held = [], 0
        bucket.append(tensor)
        held += tensor.nbytes
    if bucket:
        yield bucket


def _flattened(bucket: list[Tensor]) -> Tensor:
    return bucket[0].contiguous().view(-1) if len(bucket) == 1 else torch.cat([part.reshape(-1) for part in bucket])


def _unflattened(flat: Tensor, bucket: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
        yield tensor, values.view(tensor.shape)


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat

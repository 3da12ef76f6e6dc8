"""The training step: draw, clip, sum over ranks, add noise, count, update."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from psg._batch import Batch
from psg._clipped import Clipped, clipped_grads
from psg._comparison import comparing
from psg._errors import PsgRuntimeError, PsgTypeError, PsgValueError
from psg._repeatable import Notebook
from psg.dp import _checks, _isolation, _loading, _noise, _optimizer, _plan
from psg.dp._accounting import Accountant
from psg.dp._keys import Key
from psg.dp._ranks import Ranks
from psg.transforms import torch_internals


@dataclass(frozen=True, eq=False)
class Step:
    """What `DPSGD.step` returns, for this rank's records. It is not private."""

    losses: Tensor
    """[B]"""
    norms: Tensor
    """[B]: the norm of each record's gradient, before clipping."""


class DPSGD:
    """Trains a model with differential privacy: Poisson batches, clipped gradients and Gaussian noise.

    The weights after every step are together (`epsilon()`, `delta`)-private, for datasets that differ by one added
    record. That assumes that each row's loss depends on its own record alone. Under `torch.distributed`, every rank
    makes the same calls, with the whole dataset.

    Args:
        dataset: has `__len__` and `__getitem__`. Its size counts as public.
        loss_fn: as for `per_sample_grads`.
        batch_size: the expected size of a batch, over all ranks. It also divides the noisy sum.
        max_grad_norm, clipping, chunk_size: as for `clipped_grads`.
        noise_multiplier, target_epsilon: one of them. The second picks the least noise that keeps to it.
        epochs, steps: one of them. An epoch is `len(dataset) / batch_size` steps, and the total is rounded up.
        collate_fn, num_workers: as for a `DataLoader`.
        seed: makes the run repeatable. Whoever knows it can remove the noise.
        secure_noise: takes a cryptographic generator, and guards against attacks on the noise's low bits.

    >>> import psg, torch
    >>> model = torch.nn.Linear(4, 3)
    >>> dataset = torch.utils.data.TensorDataset(torch.randn(500, 4), torch.randint(3, (500,)))
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    >>> dp = psg.dp.DPSGD(
    ...     model, optimizer, dataset, batch_size=50, max_grad_norm=1.0, target_epsilon=3, delta=1e-5, epochs=2
    ... )
    >>> for batch in dp.batches():
    ...     _ = dp.step(batch)
    >>> dp.steps_taken, round(dp.epsilon(), 2)
    (20, 3.0)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dataset: Any,
        loss_fn: Callable[..., Any] | None = None,
        *,
        batch_size: int,
        max_grad_norm: float | Mapping[str, float],
        delta: float,
        noise_multiplier: float | None = None,
        target_epsilon: float | None = None,
        epochs: float | None = None,
        steps: int | None = None,
        clipping: str = "flat",
        chunk_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        seed: int | None = None,
        secure_noise: bool = False,
    ) -> None:
        sensitivity, dtype = _try_clipping(model, max_grad_norm, clipping, chunk_size)
        _optimizer.check_kind(optimizer)
        _optimizer.check_parameters(optimizer, dict(model.named_parameters()))
        for name, function in (("loss_fn", loss_fn), ("collate_fn", collate_fn)):
            if function is not None and not callable(function):
                raise PsgTypeError(f"{name} must be a function or None, not a {type(function).__name__}")
        self._model, self._optimizer, self._loss_fn, self._chunk_size = model, optimizer, loss_fn, chunk_size
        self._num_workers = _checks.integer(num_workers, "num_workers", 0)
        self._ranks, self._seeded, key = Ranks(model), seed is not None, Key.of(seed)

        size = _plan.size_of(dataset)
        batch_size = _checks.batch_size(batch_size, size)
        steps = _plan.steps_for(epochs, steps, size, batch_size)
        delta = _plan.checked_delta(delta, size)
        secure_noise = _noise.checked_secure(secure_noise, "secure_noise", seed)
        noise_multiplier = _plan.noise_for(noise_multiplier, target_epsilon, delta, batch_size / size, steps)
        target = None if target_epsilon is None else float(target_epsilon)
        bound = {n: float(b) for n, b in max_grad_norm.items()} if isinstance(max_grad_norm, Mapping) else sensitivity
        plan = _plan.Plan(size, batch_size, steps, target, noise_multiplier, delta, bound, str(clipping), secure_noise)
        _plan.check_std(plan, sensitivity, dtype)

        self._plan, self._key = self._join(plan, key)
        self._shares = _loading.Shares(
            _loading.Source(dataset, collate_fn), plan, self._key, self._ranks.rank, self._ranks.size
        )
        self._taken = 0
        self._started = False  # whether this object has taken a step
        self._lessons = [""] * self._ranks.size
        self._notebook = Notebook()
        self._loader: Iterator[tuple[int, Any]] | None = None
        self._drawn: _loading.Drawn | None = None

    def _join(self, plan: _plan.Plan, key: Key) -> tuple[_plan.Plan, Key]:
        """Checks that the ranks agree. Then all take the plan, the key and the weights of rank 0."""
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        layout = [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors]
        (plan, key, *first), *others = self._ranks.gather((plan, key, self._seeded, layout))
        for rank, (theirs, _, *rest) in enumerate(others, 1):
            faults = [
                f"{name} is {a} on rank 0 and {b} on rank {rank}" for name, a, b in _plan.differences(plan, theirs)
            ]
            faults += [f"only one of ranks 0 and {rank} has a seed"] * (rest[0] != first[0])
            faults += [f"the models of ranks 0 and {rank} differ in their tensors"] * (rest[1] != first[1])
            if faults:
                raise PsgValueError(f"all ranks need the same settings and the whole dataset, but {'; '.join(faults)}")
        self._ranks.copy_first_model()
        return plan, key

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation over the clipped sum's sensitivity."""
        return self._plan.noise_multiplier

    @property
    def steps(self) -> int:
        """Of the whole plan, as a scheduler needs it."""
        return self._plan.steps

    @property
    def steps_taken(self) -> int:
        return self._taken

    def epsilon(self) -> float:
        """What the steps so far have cost, at the run's `delta`."""
        accountant, plan = Accountant(), self._plan
        accountant.step(sample_rate=plan.sample_rate, noise_multiplier=plan.noise_multiplier, steps=self._taken)
        return accountant.epsilon(plan.delta)

    def batches(self) -> "Batches":
        """The run's remaining batches. Each must go to `step` before the next is drawn, even if it is empty.

        It starts with the batch that was drawn last, if that has had no step.
        """
        return Batches(self)

    def _draw(self) -> _loading.Drawn:
        if self._drawn is not None and self._drawn.difference(self._drawn.batch):
            self._drawn = self._loader = None  # the same records again, without the user's edits
        if self._drawn is None:
            if (size := len(self._shares.source.dataset)) != self._plan.dataset_size:
                raise PsgRuntimeError(f"the dataset had {self._plan.dataset_size} records, and now it has {size}")
            device, remaining = self._ranks.device, range(self._taken, self._plan.steps)
            # After an error the loader must start again at this step, or the batch would be skipped.
            loader, self._loader = self._loader, None
            with torch.inference_mode(False):
                if loader is None:
                    loader = _loading.load(self._shares, remaining, self._num_workers, device)
                self._drawn = _loading.Drawn(*next(loader), device, self._chunk_size)
            self._loader = loader if len(remaining) > 1 else None
        return self._drawn

    def step(self, batch: Any) -> Step:
        """Takes one private step with the batch that `batches` has just yielded.

        Afterwards each trainable parameter's `.grad` is the noisy gradient. If it raises before the optimiser's turn,
        no step is counted, and the batch still waits for one.
        """
        drawn = self._claim(batch)
        parameters = dict(self._model.named_parameters())
        _optimizer.check_parameters(self._optimizer, parameters)
        if not self._started:
            self._ranks.copy_first_model()  # which may have been loaded since
        clipped = self._clip_everywhere(drawn, batch, parameters)

        plan, grads = self._plan, clipped.grads
        std = plan.noise_multiplier and plan.noise_multiplier * clipped.sensitivity
        key = self._key.child("noise", self._taken) if self._seeded else Key.of(None)

        def finish(bucket: int, sums: list[Tensor]) -> None:
            _noise.add_noise(sums, std, key.child(bucket), plan.secure_noise)
            torch_internals.divide_each(sums, plan.batch_size)

        with torch.inference_mode(False), torch_internals.autocast_disabled():
            self._ranks.sum(grads.values(), finish)
            # It counts from here on, whatever the optimiser does with it.
            self._taken, self._drawn, self._started = self._taken + 1, None, True
            _optimizer.step(self._optimizer, parameters, grads)
        torch.clear_autocast_cache()  # an autocast block around the whole loop would go on with the old weights
        return Step(clipped.losses, clipped.norms)

    def _claim(self, batch: Any) -> _loading.Drawn:
        if self._taken == self._plan.steps:
            raise PsgRuntimeError(
                f"all {self._taken} planned steps are taken, and another would spend more privacy than was planned"
            )
        if self._drawn is None:
            raise PsgValueError(
                "no batch waits for a step: this one has been used already, or did not come from batches(). The "
                "guarantee needs a new Poisson batch for each step: for batch in dp.batches(): dp.step(batch)"
            )
        if difference := self._drawn.difference(batch):
            raise PsgValueError(
                f"this is not the batch that batches() yielded last: {difference}. Pass each batch once, as it is. It "
                "is on the model's device already, and any change belongs in the dataset, collate_fn or loss_fn."
            )
        return self._drawn

    def _clip_everywhere(self, drawn: _loading.Drawn, batch: Any, parameters: dict[str, nn.Parameter]) -> Clipped:
        error, news = None, None
        try:
            with _optimizer.loss_scaling_refused(), torch.inference_mode(False):
                clipped = self._clip(drawn, batch, parameters)
            if (lessons := self._notebook.text()) != self._lessons[self._ranks.rank]:
                news = lessons
        except Exception as failure:
            error = failure
        try:
            # Any rank may be the one that saves the state, so each keeps the lessons of all.
            for rank, text in enumerate(self._ranks.agree(self._taken, error, news)):
                self._lessons[rank] = self._lessons[rank] if text is None else text
        finally:
            del error  # its traceback holds this frame, and with it a failed pass's memory
        return clipped

    def _clip(self, drawn: _loading.Drawn, batch: Any, parameters: dict[str, nn.Parameter]) -> Clipped:
        device, plan = self._ranks.device, self._plan
        if not self._started:
            compare = functools.partial(comparing, self._model, loss_fn=self._loss_fn, device=device)
            _isolation.check(self._shares.source, self._shares.indices(self._taken), compare)
        for parameter in parameters.values():
            parameter.grad = None
        # Masks that others could predict would let one record change the others' gradients, by shifting their rows.
        with (
            self._key.child("model", self._taken, self._ranks.rank).in_global_generators(device),
            self._notebook.in_use() if self._seeded else contextlib.nullcontext(),
        ):
            clipped = clipped_grads(
                self._model,
                # Once the loss has had a gradient, a batch with none is chance and no fault.
                Batch(batch if drawn.stand_in is None else drawn.stand_in, device, may_be_constant=self._taken > 0),
                self._loss_fn,
                max_grad_norm=plan.max_grad_norm,
                clipping=plan.clipping,
                chunk_size=self._chunk_size,
            )
        if drawn.stand_in is None:
            return clipped
        # The pass ran so that state such as a spectral norm's advances, which would otherwise betray an empty batch.
        for total in clipped.grads.values():
            total.zero_()
        return dataclasses.replace(clipped, losses=clipped.losses[:0].clone(), norms=clipped.norms[:0].clone())

    def _seed_digest(self) -> str | None:
        return self._key.child("digest").octets(16).hex() if self._seeded else None

    def state_dict(self) -> dict[str, Any]:
        """The settings and the count of steps, in plain values. Save the model's and the optimiser's state beside it.

        It is the same on all ranks. That of a run without a seed says nothing of its batches or its noise.
        """
        return _plan.Saved(self._plan, self._taken, self._seed_digest(), self._lessons * self._seeded).as_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues a saved run, which must have had the same privacy settings and seed. Call it on every rank."""
        saved = _plan.read(state, self._plan, self._seed_digest())
        if self._started and saved.steps_taken < self._taken:
            raise PsgValueError(
                f"this run has taken {self._taken} steps, and privacy that is spent cannot be taken back by loading a "
                f"state with {saved.steps_taken}. To go back to earlier weights, load only those."
            )
        lessons = [*saved.lessons, *[""] * self._ranks.size][: self._ranks.size]
        try:
            self._notebook = Notebook(lessons[self._ranks.rank])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PsgValueError(f"the state is damaged: its lessons cannot be read ({error})") from error
        self._plan = dataclasses.replace(self._plan, noise_multiplier=saved.plan.noise_multiplier)
        self._taken, self._lessons = saved.steps_taken, lessons
        self._drawn = self._loader = None


class Batches(Iterator[Any]):
    """What `DPSGD.batches` returns. Its length is the number of steps that remain."""

    def __init__(self, run: DPSGD) -> None:
        self._run = run
        self._last: int | None = None  # the step that the last batch was for

    def __len__(self) -> int:
        return self._run.steps - self._run.steps_taken

    def __next__(self) -> Any:
        if self._last == self._run.steps_taken:
            raise PsgRuntimeError(
                f"batch {self._last + 1} was drawn but skipped. Every batch needs a step, even an empty one, since "
                "which ones are skipped could depend on the data. A new call of batches() starts with that batch."
            )
        if not len(self):
            raise StopIteration
        batch = self._run._draw().batch
        self._last = self._run.steps_taken
        return batch


def _try_clipping(model: nn.Module, max_grad_norm: Any, clipping: Any, chunk_size: Any) -> tuple[float, torch.dtype]:
    """Has `clipped_grads` check its arguments. Returns the sensitivity, and the narrowest dtype among the sums."""
    nothing = Batch(torch.empty(0), torch.device("cpu"))
    result = clipped_grads(model, nothing, max_grad_norm=max_grad_norm, clipping=clipping, chunk_size=chunk_size)
    return result.sensitivity, min((total.dtype.to_real() for total in result.grads.values()), key=lambda d: d.itemsize)

"""Random numbers in a vmapped pass, where each sample must draw as it would in the loop."""

import functools
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psg.transforms.signals import Stop


def _python_states() -> tuple[Any, ...]:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), [v.tobytes() if isinstance(v, np.ndarray) else v for v in state["state"].values()]


@functools.lru_cache(maxsize=8)
def _seeded_state(seed: int) -> Tensor:
    return torch.Generator().manual_seed(seed).get_state()


def _just_seeded() -> bool:
    return torch.equal(torch.get_rng_state(), _seeded_state(torch.initial_seed()))


class Draws:
    """Watches the global generators over one forward pass. Enter it outside the vmap level.

    A loss that seeds or rewinds a generator gives all samples the same numbers in the loop, and different ones in
    vmap. So between draws a generator must stay where the last one left it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._drew = False

    def __enter__(self) -> "Draws":
        self._seeded = torch.get_rng_state() if _just_seeded() else None
        if self._seeded is not None:
            torch.rand((), device="cpu")  # or else seeding it again would go unseen
        self._start = self._expected = self._torch_states()
        self._python = _python_states()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        rewound = kind is None and self._drew and self._moved()
        if self._seeded is not None and torch.equal(torch.get_rng_state(), self._start[0]):
            torch.set_rng_state(self._seeded)
        if rewound:
            raise Stop("the loss resets a generator after drawing from it")
        if kind is None and _python_states() != self._python:
            raise Stop("the loss draws from Python's or NumPy's generator, which vmap cannot do for each sample")

    def _torch_states(self) -> list[Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self._device).get_rng_state(self._device)]

    def _moved(self) -> bool:
        return not all(map(torch.equal, self._expected, self._torch_states()))

    def any_so_far(self) -> bool:
        return self._drew or self._moved()

    def before_draw(self, name: str, arguments: Iterable[Any]) -> None:
        if any(isinstance(value, torch.Generator) for value in arguments) or self._moved():
            raise Stop(f"{name} draws from a generator that the loss controls")

    def after_draw(self) -> None:
        before, self._expected = self._expected, self._torch_states()
        self._drew = self._drew or not all(map(torch.equal, before, self._expected))

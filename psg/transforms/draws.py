"""Random numbers in a vmapped pass, where each sample must draw as it would in the loop."""

import functools
import random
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
    """Watches the global generators over one forward pass. Enter it outside the vmap level."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __enter__(self) -> "Draws":
        self._seeded = torch.get_rng_state() if _just_seeded() else None
        if self._seeded is not None:
            torch.rand((), device="cpu")  # from here on, a generator that is just seeded was seeded by the loss
        self._torch, self._python = self._torch_states(), _python_states()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._seeded is not None and torch.equal(torch.get_rng_state(), self._torch[0]):
            torch.set_rng_state(self._seeded)
        if kind is None and _python_states() != self._python:
            raise Stop("the loss draws from Python's or NumPy's generator, which vmap cannot do for each sample")

    def _torch_states(self) -> list[Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self._device).get_rng_state(self._device)]

    def any_so_far(self) -> bool:
        return not all(map(torch.equal, self._torch, self._torch_states()))

    def before_draw(self, name: str, generator: torch.Generator | None) -> None:
        """A loss that seeds a generator gives all samples the same numbers in the loop, and different ones in vmap."""
        if generator is not None or _just_seeded():
            raise Stop(f"{name} draws from a generator that the loss controls")

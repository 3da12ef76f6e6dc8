"""How one run of `grad` under vmap collects the factors of the tensors that all samples share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from psg.transforms.levels import Level
from psg.transforms.weights import Owner, stand_in


class Collection:
    """`add(total, factor, parameter)` materialises a factor, onto `total` if there is one.

    Rules deliver straight to it, as for a model, unless the gradients need a graph.
    """

    def __init__(self, add: Callable[[Tensor | None, Any, Tensor], Tensor]) -> None:
        self.add = add
        self.running = False  # its own backward pass is under way
        self._totals: dict[int, Tensor] = {}
        self._direct: list[Owner] = []

    def adopt(self, place: int, start: Tensor, value: Tensor, level: Level, *, needs_graph: bool) -> None:
        """Makes `start` the stand-in of the shared `value`."""
        name = f"differentiated tensor {place}"
        if needs_graph or level.differentiating or level.stand_ins:
            owner = Owner(name, value, None)
            owner.collection = self
        else:
            owner = Owner(name, value, deliver_to(self._totals, place, value, self.add), depth=1)
            self._direct.append(owner)
        stand_in(start, owner)

    def rules_out_a_graph(self) -> bool:
        return any(owner.tapped for owner in self._direct)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        self.running = True
        try:
            yield
        finally:
            self.running = False

    def take(self, place: int, dense: Tensor | None) -> Tensor | None:
        """The whole gradient of a stand-in, given the part that autograd found."""
        return total_of(dense, self._totals.pop(place, None))


def deliver_to(totals: dict[int, Tensor], place: int, value: Tensor, add: Callable[..., Tensor]) -> Any:
    def deliver(name: str, factor: Any, op: str) -> None:
        totals[place] = add(totals.get(place), factor, value)

    return deliver


def total_of(dense: Tensor | None, factored: Tensor | None) -> Tensor | None:
    return dense if factored is None else factored if dense is None else factored.add_(dense)

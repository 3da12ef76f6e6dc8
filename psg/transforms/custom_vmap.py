"""`custom_vmap` and `sequential_vmap`: a batch rule for a function of the user's."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from psg._errors import PsgRuntimeError, PsgTypeError, PsgValueError
from psg.transforms import backward, cuts, graphs, hooked, rule_calls, torch_internals, trees
from psg.transforms.backward import Grads
from psg.transforms.custom_vjp import CustomVjp
from psg.transforms.draws import Position, device_of
from psg.transforms.levels import below, open_levels, to_front, with_stand_ins
from psg.transforms.registry import Rule, VmapInfo, name_of
from psg.transforms.replay import Autocast, Replay, cannot_repeat
from psg.transforms.results import Results
from psg.transforms.signals import make_final
from psg.transforms.torch_internals import Layer
from psg.transforms.weights import owner_behind

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)
_F = TypeVar("_F", bound=Callable[..., Any])


class WithVmap(Protocol[_P, _R]):
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    def def_vmap(self, rule: _F) -> _F: ...


def custom_vmap(f: Callable[_P, _R]) -> WithVmap[_P, _R]:
    """`f` with a batch rule of your own, which `f.def_vmap(rule)` sets.

    `rule(info, in_dims, *args)` returns `(output, out_dims)`. `info` has `batch_size` and `randomness`. Batch axes
    arrive at 0, and `in_dims` mirrors the arguments with 0 or None. `out_dims` has the output's structure or a prefix
    of it, with None for what all samples share. Outside vmap, or with no batched argument, `f` itself runs. Gradients
    of a batched call differentiate the rule.

    >>> import psg, torch
    >>> @psg.custom_vmap
    ... def dot(x, y):
    ...     return x @ y
    >>> @dot.def_vmap
    ... def dot_rule(info, in_dims, x, y):
    ...     return (x * y).sum(-1), 0
    >>> psg.vmap(dot, in_dims=(0, None))(torch.ones(2, 3), torch.ones(3))
    tensor([3., 3.])
    """
    return hooked.decorated(f, CustomVmap(f), "def_vmap")  # type: ignore[no-any-return]


def sequential_vmap(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, which under vmap runs on one sample after another while the code around it stays batched.

    >>> import psg, torch
    >>> count = psg.sequential_vmap(lambda x: torch.tensor(len(x.unique())))
    >>> psg.vmap(count)(torch.tensor([[1, 1, 2], [1, 2, 3]]))
    tensor([2, 3])
    """
    hook = CustomVmap(f, is_loop=True)
    function = hooked.decorated(f, hook, "def_vmap")

    def loop(info: VmapInfo, in_dims: Any, *args: Any, **kwargs: Any) -> Any:
        leaves, spec = trees.flatten(args)
        dims = trees.spread(in_dims, args) or ()
        mapped = trees.Parts(leaves, spec, [place for place, dim in enumerate(dims) if dim is not None])
        columns = [leaves[place] for place in mapped.places]
        results, position = Results(f"sequential_vmap({hook.name})"), Position(device_of(columns))
        if not info.batch_size:
            output = function(*mapped.fill(column.new_zeros(column.shape[1:]) for column in columns), **kwargs)
            results.add_nothing(*reversed(trees.flatten(output)))
        for row, sample in enumerate(zip(*(column.unbind() for column in columns), strict=True)):
            if info.randomness == "same":
                position.restore()
            results.add_one(row, *reversed(trees.flatten(function(*mapped.fill(sample), **kwargs))))
        if info.randomness == "error" and position.left():
            raise PsgRuntimeError(f"{hook.name} draws random numbers, but vmap has randomness='error'")
        out_dims = results.tensor_dims()
        return results.gather(out_dims), out_dims

    hook.def_vmap(loop)
    return function  # type: ignore[no-any-return]


def rules_apply_under(layers: Sequence[Layer]) -> bool:
    """torch can follow a custom derivative through all transforms but `functionalize` and a second forward mode."""
    kinds = [layer.kind for layer in layers]
    return "Functionalize" not in kinds and kinds.count("Jvp") < 2


class CustomVmap:
    def __init__(self, function: Callable[..., Any], *, is_loop: bool = False) -> None:
        self.function, self.name = function, name_of(function)
        self._is_loop = is_loop  # the rule runs the function's own code and no other
        self._rule: Rule | None = None
        self._links: dict[Hashable, cuts.Links] = {}

    def def_vmap(self, rule: _F) -> _F:
        """Sets the batch rule, and returns it."""
        if self._rule:
            raise PsgValueError(f"{self.name} already has a batch rule: {self._rule.label}")
        self._rule = Rule(rule, self.function, self.name)
        return rule

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch_internals.current_level() is None or not any(map(self._is_batched, trees.split((args, kwargs))[0])):
            return self.function(*args, **kwargs)
        if self._rule is None:
            raise PsgRuntimeError(
                f"{self.name} is a custom_vmap function and is called on a batch, but it has no batch rule. Set one "
                f"with {self.name}.def_vmap."
            )
        if inspect.isfunction(self.function):
            inspect.signature(self.function).bind(*args, **kwargs)  # a bad call is the caller's fault, not the rule's
        bound, rest = self._rule.bind(args, kwargs)
        for name, value in rest.items():
            if any(map(torch_internals.batch_levels, with_stand_ins(trees.split(value)[0]))):
                raise PsgTypeError(
                    f"{self.name} gets a batched tensor or a trainable parameter as the keyword {name}, for which "
                    "in_dims has no place. Make it a positional argument."
                )
        tensors, parts = trees.split(tuple(bound))
        inner = hooked.hook_of(self.function)
        if isinstance(inner, CustomVjp) and any(map(graphs.is_differentiated, tensors)):
            return inner.differentiated(bound, rest, self)
        tensors = list(with_stand_ins(tensors))
        number = max(level for tensor in tensors for level in torch_internals.batch_levels(tensor))
        layer, *above = torch_internals.layers()[number - 1 :]
        if not rules_apply_under(above):
            return self.function(*args, **kwargs)
        if any(other.kind != "Vmap" for other in above) and any(map(graphs.is_differentiated, tensors)):
            return self._under_torch_func(self._rule, tensors, parts, rest)
        result = self._run(self._rule, layer, tensors, parts, rest)
        return self.function(*args, **kwargs) if result is NotImplemented else result

    def _is_batched(self, tensor: Tensor) -> bool:
        """A stand-in has a batch axis, but in the user's eyes all samples share it."""
        return bool(torch_internals.batch_levels(tensor)) and (self._is_loop or owner_behind(tensor) is None)

    def _run(self, rule: Rule, layer: Layer, tensors: list[Tensor], parts: trees.Parts, rest: dict[str, Any]) -> Any:
        levels = [level for level in open_levels() if level.number >= layer.level]
        stand_ins = levels[0].stand_ins if levels else None
        info = VmapInfo(layer.batch_size, layer.randomness)
        with contextlib.ExitStack() as stack:
            for level in levels:
                own = level.number == layer.level
                stack.enter_context(level.running_below(self.name, may_draw=own or level.info.randomness == "same"))
            stack.enter_context(below(layer.level))
            pairs = [rule_calls.for_rule(*_unwrap(tensor, layer.level), stand_ins) for tensor in tensors]
            physical, in_dims = [tensor for tensor, _ in pairs], parts.blank().fill(dim for _, dim in pairs)
            entries = cuts.Entries(physical) if torch.is_grad_enabled() else None
            batched = [tensor for tensor, dim in pairs if dim is not None]
            try:
                result = rule_calls.run(rule, self._call, info, in_dims, parts.fill(physical), rest, batched)
            except Exception as error:
                # A rule that closes over a batched tensor cannot run, but the loop can.
                if not self._is_loop and "escaped" not in str(error):
                    make_final(error)
                raise
            if result is NotImplemented:
                return result
            rule.wrap_result(result, layer.level, layer.batch_size)
            output, out_dims = result
            if entries and entries.places and not self._is_loop:
                args = parts.fill(tensors)
                output = cuts.guarded(output, physical, entries, lambda: self._own_links(args, rest), rule.label)
        return rule.wrap_result((output, out_dims), layer.level, layer.batch_size)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        return self(args, kwargs)

    def _own_links(self, args: Sequence[Any], rest: dict[str, Any]) -> cuts.Links:
        if (key := hooked.signature_of((args, rest))) in self._links:
            return self._links[key]
        return hooked.remember(self._links, key, cuts.links_of(lambda *args: self.function(*args, **rest), args))  # type: ignore[no-any-return]

    def _under_torch_func(self, rule: Rule, tensors: list[Tensor], parts: trees.Parts, rest: dict[str, Any]) -> Any:
        """The graph of a `grad` or `jvp` inside the vmap cannot hold the rule's ops. Its backward runs them again."""
        position, autocast = Position(device_of(tensors)), Autocast()
        values, outputs = trees.split(self(parts.fill(t.detach() for t in tensors), rest), graphs.is_inexact)
        obstacle = cannot_repeat(rule.label) if position.left() else None
        places = [place for place, tensor in enumerate(tensors) if graphs.is_differentiated(tensor)]

        def flat(*tensors: Tensor) -> list[Tensor]:
            with autocast.again():
                leaves = trees.flatten(self(parts.fill(tensors), rest))[0]
            return [leaves[place] for place in outputs.places]

        derivative = CustomVmap(lambda saved, cotangents: backward.pull_back_some(flat, saved, places, cotangents))

        @derivative.def_vmap
        def derivative_rule(info: VmapInfo, in_dims: Any, saved: list[Tensor], cotangents: list[Any]) -> Any:
            size, dims = info.batch_size, [0 if place in places else dim for place, dim in enumerate(in_dims[0])]
            saved = [
                t if dim is None else to_front(t, old, size)
                for t, old, dim in zip(saved, in_dims[0], dims, strict=True)
            ]
            cotangents = [
                t if t is None else to_front(t, dim, size) for t, dim in zip(cotangents, in_dims[1], strict=True)
            ]
            replay = Replay(flat, info, tuple(dims), trees.split(tuple(saved))[1], range(len(cotangents)), 0)
            return replay.gradients(saved, places, cotangents), 0

        derivative._is_loop = True

        def run(saved: Sequence[Tensor], cotangents: Grads) -> Grads:
            if obstacle:
                raise PsgRuntimeError(obstacle)
            return derivative((list(saved), list(cotangents)), {})  # type: ignore[no-any-return]

        return outputs.fill(backward.attach(values, [tensors[place] for place in places], tensors, run, linear=True))


def _unwrap(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """Like `unwrap`, through the wrappers of transforms further in."""
    views = torch_internals.nesting(tensor)
    return torch_internals.unwrap(next(v for v in views if -1 <= torch_internals.level_of(v) <= level), level)

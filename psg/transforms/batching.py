"""The mode of a vmapped pass. It swaps parameters for their stand-ins and sends each op to its rule."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from psg._errors import PsgError, PsgRuntimeError, is_out_of_memory, summary
from psg.transforms import autocast, torch_internals
from psg.transforms.guard import Guard
from psg.transforms.indexing import Selections, laid_out_as_for_one_sample
from psg.transforms.op_loop import BROKEN, loop_op
from psg.transforms.ops import Function, Kind, Op, describe, tensors_in
from psg.transforms.registry import RULES, Rule, VmapInfo
from psg.transforms.signals import Groups, Stop
from psg.transforms.state import ModelState
from psg.transforms.torch_internals import is_batched
from psg.transforms.values import Values
from psg.transforms.weights import Owner, owner_of, stand_in

# Stand-ins that a model's own code got hold of. One outlives its pass only if that code has cached it.
EXPOSED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Batching(Guard):
    def __init__(
        self,
        state: ModelState,
        parameters: Mapping[str, Tensor],
        values: Values,
        deliver: Callable[[str, Any, str], None],
    ) -> None:
        super().__init__(state)
        self.values, self.level = values, values.level
        self.stand_ins: list[tuple[str, Tensor]] = []
        self._stopped: tuple[str, Groups] | None = None
        self.selections = Selections(self.level)
        self._info = VmapInfo(values.batch_size)
        self._inside: Function | None = None  # the Python function whose body is running
        self._deliver = deliver
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._leaves: dict[int, Tensor] = {}

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = describe(func)
        kwargs = kwargs or {}
        if op.kind is Kind.METADATA:
            return func(*args, **kwargs)
        try:
            self.inspect(op, args, kwargs)
            if op.kind is not Kind.COMPUTE:
                return self._special(func, op, args, kwargs)
            if op.random and (op.body is None or op.function in RULES):
                return self._draw(func, op, args, kwargs)
            return self._compute(func, op, args, kwargs)
        except Stop as stop:
            reason, groups = stop.reason, stop.groups
        except Exception as error:
            if isinstance(error, PsgError) or is_out_of_memory(error):
                raise
            reason, groups = f"{op.name} fails under vmap ({summary(error)})", ()
        self.stop(f"{reason}, in {self.caller()[0]}", groups)

    def stop(self, reason: str, groups: Groups = ()) -> NoReturn:
        # Not the signal itself is kept: its traceback would close a cycle that holds on to the pass's activations.
        self._stopped = self._stopped or (reason, groups)
        raise Stop(*self._stopped)

    def raise_if_stopped(self) -> None:
        """A bare `except:` in the model may have swallowed the signal."""
        if self._stopped:
            raise Stop(*self._stopped)

    def _draw(self, func: Function, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch_internals.below_level(self.values.draws.before_draw, op.name, (*args, *kwargs.values()))
        result = self._compute(func, op, args, kwargs)
        torch_internals.below_level(self.values.draws.after_draw)
        return result

    def _compute(self, func: Function, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name == "data=":
            if any(map(is_batched, tensors_in(args))):
                raise Stop("a tensor's .data is replaced")
            self._leaves.pop(id(args[0]), None)  # its stand-in shows the old memory
            return func(*args)
        result = self._try_rule(op, args, kwargs)
        if result is NotImplemented:
            # A body may call a C function that goes by the Python function's name.
            if op.body and func is not self._inside and not autocast.governs(op, args):
                return self._step_inside(func, op.body, args, kwargs)
            result = self._generic(func, op, args, kwargs)
        if type(result) is Tensor and not result.is_floating_point() and is_batched(result):
            self.values.follow(op, args, kwargs, result)
        return result

    def _step_inside(self, func: Function, body: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A mode is off inside a function that it handles. There ops would miss their rules and checks."""
        outer, self._inside = self._inside, func
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            self._inside = outer

    def _generic(self, func: Function, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Without autograd a parameter is a constant: what follows from it is computed once, and may be stored.
        if torch.is_grad_enabled():
            args = self._substitute(args)
            if kwargs:
                kwargs = dict(zip(kwargs, self._substitute(kwargs.values()), strict=True))
        broken = BROKEN.get(op.name)
        if broken and broken(*args, **kwargs) and any(map(is_batched, tensors_in((*args, *kwargs.values())))):
            self._need_own_level(op)
            return torch_internals.below_level(loop_op, func, op, args, kwargs, self.level, self._info.batch_size)
        if torch_internals.any_autocast_enabled() and torch_internals.current_level() == self.level:
            args, kwargs = autocast.cast_arguments(func, op, args, kwargs, self.level)
        result = func(*args, **kwargs)
        if op.name == "__getitem__":
            self.selections.follow(args[0], args[1], result)
            return laid_out_as_for_one_sample(args[0], args[1], result, self.level)
        return result

    def _need_own_level(self, op: Op) -> None:
        if torch_internals.current_level() != self.level:
            raise Stop(f"{op.name} is called inside another function transform")

    def _special(self, func: Function, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.kind is Kind.AUTOGRAD:
            raise Stop(f"{op.name.rstrip('=')} needs autograd to see one sample at a time")
        tensors = list(tensors_in((*args, *kwargs.values())))
        if op.kind is Kind.FOREIGN:
            if (result := self._try_rule(op, args, kwargs)) is not NotImplemented:
                return result
            if torch_internals.current_level() != self.level or any(is_batched(t) or t.requires_grad for t in tensors):
                name = f"{args[0].__name__}.apply" if args and isinstance(args[0], type) else op.name
                raise Stop(f"{name} may have a backward of its own, which must see one sample at a time")
        if not any(map(is_batched, tensors)):
            return func(*args, **kwargs)
        if op.kind is Kind.DETACH:
            return tensors[0].detach()
        if op.kind is Kind.PHYSICAL or torch_internals.current_level() != self.level:
            raise Stop(f"{op.name} has no meaning for a vmapped tensor")
        if op.kind is Kind.REQUIRES_GRAD:
            return torch_internals.requires_grad(tensors[0])
        return torch_internals.below_level(self.values.read, func, op, args, kwargs)

    def _leaf(self, parameter: Tensor) -> Tensor:
        """The parameter's stand-in. Call it below the vmap level."""
        leaf = self._leaves.get(id(parameter))
        if leaf is None:
            name = self._names[id(parameter)]
            leaf = stand_in(Owner(name, parameter.detach(), self._deliver), self._info.batch_size)
            self._leaves[id(parameter)] = leaf
            self.stand_ins.append((name, leaf))
        return leaf

    def _substitute(self, values: Any) -> Any:
        """`values`, with a vmapped stand-in for each trainable parameter."""
        result = None
        for position, value in enumerate(values):
            if id(value) in self._names:
                if torch_internals.current_level() != self.level:
                    raise Stop("a parameter is used inside another function transform")
                leaf = torch_internals.below_level(self._leaf, value)
                EXPOSED[id(leaf)] = leaf
                new = torch_internals.wrap(leaf, self.level)
            elif type(value) not in (list, tuple) or (new := self._substitute(value)) is value:
                continue
            result = result or list(values)
            result[position] = new
        if result is None:
            return values
        return result if type(values) is list else tuple(result)

    def _try_rule(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule = RULES.get(op.function)
        if rule is None or kwargs.get("out") is not None:
            return NotImplemented
        self._need_own_level(op)
        bound, rest = rule.bind(args, kwargs)
        if rest and any(is_batched(t) or id(t) in self._names for t in tensors_in(rest.values())):
            return NotImplemented  # in_dims has no place for a keyword
        result = torch_internals.below_level(self._run_rule, rule, op, bound, rest)
        return result if result is NotImplemented else rule.wrap_result(result, self.level, self._info.batch_size)

    def _run_rule(self, rule: Rule, op: Op, bound: list[Any], rest: dict[str, Any]) -> Any:
        batched: list[Tensor] = []
        physical, in_dims = self._unwrap(bound, batched)
        if not batched:
            return NotImplemented
        owners = [owner for owner in map(owner_of, batched) if owner]
        for owner in owners:
            owner.rule, owner.owes_factor = op.name, False
        result = rule.function(self._info, in_dims, *physical, **rest)
        if result is not NotImplemented and torch.is_grad_enabled():
            _check_gradients_flow(rule, result, batched, owners)
        return result

    def _unwrap(self, values: Any, batched: list[Tensor]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The physical values, batch axis first, and their in_dims. Adds those that have one to `batched`."""
        items, dims = [], []
        for value in values:
            dim: Any = None
            if id(value) in self._names and torch.is_grad_enabled():
                value, dim = self._leaf(value), 0
            elif isinstance(value, Tensor):
                value, dim = torch_internals.unwrap(value, self.level)
                if dim:
                    value, dim = value.movedim(dim, 0), 0
            elif type(value) in (list, tuple) and any(True for _ in tensors_in(value)):
                value, dim = map(type(value), self._unwrap(value, batched))
            if dim == 0:
                batched.append(value)
            items.append(value)
            dims.append(dim)
        return tuple(items), tuple(dims)


def _check_gradients_flow(rule: Rule, result: Any, inputs: list[Tensor], owners: list[Owner]) -> None:
    for owner in owners:
        if owner.owes_factor:
            raise PsgRuntimeError(
                f"{rule.label} took the shared value of {owner.name} but attached no factor for it, so its gradient "
                "would be lost. Pass the output through psg.attach_factors."
            )
    outputs = [t for t in tensors_in(result[:1] if type(result) is tuple else ()) if t.is_floating_point()]
    if outputs and not any(t.requires_grad for t in outputs) and any(t.requires_grad for t in inputs):
        raise Stop(f"{rule.label} cuts the autograd graph")

"""What must hold for each case. A law returns what the loop gives, and a function that gets the same from a vmap."""

import warnings

import torch
from torch.utils import _pytree as pytree

import psg
from tests.op_db.samples import select

TOLERANCES = {torch.float32: 1e-4, torch.complex64: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Psg:
    grad = staticmethod(psg.grad)

    @staticmethod
    def vmap(function, in_dims=0):
        return psg.vmap(function, in_dims, randomness="same")  # random ops come seeded, and so draw alike in the loop


class Torch:
    grad = staticmethod(torch.func.grad)

    @staticmethod
    def vmap(function, in_dims=0):
        return torch.vmap(function, in_dims, randomness="same")


def stack(results):
    return pytree.tree_map(lambda *rows: None if rows[0] is None else torch.stack(rows), *results)


def _inexact(result):
    return [t for t in pytree.tree_leaves(result) if t is not None and (t.is_floating_point() or t.is_complex())]


def _slopes(tensor, phase=0):
    return (torch.arange(1, tensor.numel() + 1) + phase).sin().view(tensor.shape).to(tensor.dtype)


def _loss(case):
    if not case.differentiable:
        raise TypeError("the sample has no gradient")
    return lambda *args: sum((t * _slopes(t)).sum().real for t in _inexact(case.function(*args)))


def _tracked(case, args):
    args = [arg.detach().requires_grad_(place in case.differentiable) for place, arg in enumerate(args)]
    return args, [args[place] for place in case.differentiable]


def value(case):
    expected = stack([case.function(*case.row(i)) for i in range(case.size)])
    return expected, lambda library: library.vmap(case.function, case.in_dims)(*case.args)


def nested(case):
    """Two levels. Where several arguments are all batched, each level takes every other one."""
    if len(case.args) == 1 or None in case.in_dims or case.written:
        outer, inner = tuple(None if dim is None else 0 for dim in case.in_dims), case.in_dims
        pairs = zip(case.args, case.in_dims, strict=True)
        args = [arg if dim is None else torch.stack([arg, arg.flip(dim)]) for arg, dim in pairs]
    else:
        outer, inner = (tuple(None if i % 2 == odd else d for i, d in enumerate(case.in_dims)) for odd in (0, 1))
        args = case.args

    def loop(function, in_dims):
        def looped(*args):
            size = next(arg.shape[dim] for arg, dim in zip(args, in_dims, strict=True) if dim is not None)
            return stack([function(*select(args, in_dims, i)) for i in range(size)])

        return looped

    expected = loop(loop(case.function, inner), outer)(*args)
    return expected, lambda library: library.vmap(library.vmap(case.function, inner), outer)(*args)


def _per_sample(case):
    def gradient(row):
        args, inputs = _tracked(case, row)
        return torch.autograd.grad(_loss(case)(*args), inputs, materialize_grads=True)

    return stack([tuple(grad.to_dense() for grad in gradient(case.row(i))) for i in range(case.size)])


def vmap_of_grad(case):
    numbers = tuple(case.differentiable)
    return _per_sample(case), lambda lib: lib.vmap(lib.grad(_loss(case), numbers), case.in_dims)(*case.args)


def vmap_of_torch_func_grad(case):
    gradient = Torch.grad(_loss(case), tuple(case.differentiable))
    expected = stack([gradient(*case.row(i)) for i in range(case.size)])
    return expected, lambda library: library.vmap(gradient, case.in_dims)(*case.args)


def backward_of_vmap(case):
    def gradient(losses_of):
        args, inputs = _tracked(case, case.args)
        losses = losses_of(args)
        return [g.to_dense() for g in torch.autograd.grad(losses, inputs, _slopes(losses), materialize_grads=True)]

    expected = gradient(lambda args: torch.stack([_loss(case)(*case.row(i, args)) for i in range(case.size)]))
    return expected, lambda library: gradient(lambda args: library.vmap(_loss(case), case.in_dims)(*args))


def batched_cotangents(case):
    args, inputs = _tracked(case, case.row(0))
    outputs = [t for t in _inexact(case.function(*args)) if t.requires_grad]
    rows = [[_slopes(t, phase) for t in outputs] for phase in range(case.size)]

    def gradient(cotangents):
        grads = torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, allow_unused=True)
        return [grad for grad in grads if grad is not None]

    return stack(list(map(gradient, rows))), lambda library: library.vmap(gradient)(stack(rows))


LAWS = [value, nested, vmap_of_grad, backward_of_vmap, batched_cotangents, vmap_of_torch_func_grad]


def _difference(found, expected, by_value):
    found, expected = pytree.tree_leaves(found), pytree.tree_leaves(expected)
    if len(found) != len(expected):
        return f"{len(found)} outputs, not {len(expected)}"
    for a, b in zip(found, expected, strict=True):
        if a is None or b is None:
            if a is not b:
                return "None against a tensor"
        elif (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        elif by_value:
            a, b = a.detach().to_dense(), b.detach().to_dense()
            if b.dtype is torch.complex32:
                a, b = a.cfloat(), b.cfloat()
            tolerance = TOLERANCES.get(b.dtype, 1e-7) if b.is_floating_point() or b.is_complex() else 0
            scale = b[b.isfinite()].abs().max().item() if tolerance and b.isfinite().any() else 0
            if not torch.allclose(a, b, rtol=tolerance, atol=tolerance * max(1, scale) / 100, equal_nan=True):
                return f"values differ by up to {(a.cdouble() - b.cdouble()).abs().max():.3g}"
    return None


def judge(law, case, libraries):
    """A verdict and a note for each library, or None if the loop itself does not take the case.

    The verdicts are "batched", "looped" (right, by the loop over the whole function), "raises" and "wrong".
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            expected, run = law(case)
    except Exception:
        return None
    verdicts = []
    for library in libraries:
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                found = run(library)
        except Exception as error:
            verdicts.append(("raises", f"{type(error).__name__}: {error}"))
            continue
        loops = [str(w.message) for w in caught if "one sample at a time" in str(w.message)]
        difference = _difference(found, expected, by_value="empty" not in case.name.split()[0])
        verdicts.append(("wrong", difference) if difference else ("looped", loops[0]) if loops else ("batched", ""))
    return verdicts

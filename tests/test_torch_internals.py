"""What psg assumes of torch's private API. A failure here says which assumption a new release broke."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import psg
from psg.transforms import torch_internals as internals


def test_levels_and_wrapping():
    x = torch.randn(2, 3, requires_grad=True)
    assert internals.current_level() is None
    with internals.vmap_level(3) as level:
        wrapped = internals.wrap(x, level, 1)
        assert (wrapped.shape, internals.current_level()) == ((2,), level)
        assert (internals.is_batched(wrapped), internals.is_batched(x)) == (True, False)
        physical, dim = internals.unwrap(wrapped, level)
        assert physical is x
        assert (wrapped.requires_grad, internals.requires_grad(wrapped)) == (False, True)
        assert (dim, internals.unwrap(x, level)[1]) == (1, None)
        assert internals.is_batched(torch.rand(()))
        assert internals.below_level(internals.current_level) is None
    assert internals.current_level() is None


def test_autocast():
    with torch.autocast("cpu"):
        assert internals.any_autocast_enabled()
        with internals.autocast_disabled():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
    assert not internals.any_autocast_enabled()
    assert internals.has_autocast_policy("linear", "cpu")
    assert internals.has_autocast_policy("softmax", "cuda")
    assert not internals.has_autocast_policy("add", "cpu")


def test_versions_and_hooks():
    x = torch.ones(2)
    x[0].add_(1)
    assert internals.version(x) == 1
    assert not internals.has_gradient_hooks(x.requires_grad_())
    x.register_hook(print)
    assert internals.has_gradient_hooks(x)


def test_modules():
    layer = nn.BatchNorm1d(2)
    parameters, buffers = internals.registered_tensors(layer)
    assert parameters["weight"] is layer.weight
    assert buffers["running_mean"] is layer.running_mean
    assert (internals.is_batch_norm(layer), internals.is_batch_norm(nn.InstanceNorm1d(2))) == (True, False)


def test_the_compiler_is_noticed():
    torch.compile(torch.sin, backend="eager")
    assert internals.compiler_loaded()


def test_operators():
    @torch.library.custom_op("psg_tests::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert internals.operator_of(copy) is torch.ops.psg_tests.copy.default
    namespaces = map(internals.operator_namespace, (torch.ops.psg_tests.copy, torch.ops.aten.sin.default, torch.sin))
    assert list(namespaces) == ["psg_tests", "aten", None]
    assert internals.usual_spelling(torch.ops.aten.linear.default, "linear") is F.linear
    assert internals.usual_spelling(torch.ops.aten.conv2d, "conv2d") is F.conv2d
    assert list(map(internals.draws_random_numbers, ("randint", "multinomial", "eq"))) == [True, True, False]


def test_a_mode_sees_inside_a_body():
    seen = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Recorder():
        internals.body_of(F.relu)(x)
        with internals.modes_disabled():
            x.sin()
    assert seen == [torch.relu]
    assert internals.body_of(torch.relu) is None


def test_no_other_module_uses_private_torch():
    for path in Path(psg.__file__).parent.rglob("*.py"):
        if path.name != "torch_internals.py":
            assert not re.search(r"torch(\.\w+)*\._(?!_)", path.read_text()), path

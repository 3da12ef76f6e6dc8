"""Fast, exact per-sample gradients for any PyTorch model. The names in `__all__` are the whole public API."""

from psg import factors
from psg import rules as _rules  # noqa: F401  (registers the built-in rules)
from psg._errors import PsgError
from psg._explain import explain
from psg._grad import grad, grad_and_value
from psg._per_sample import per_sample_grads
from psg._vmap import vmap
from psg.transforms.custom_vjp import custom_vjp
from psg.transforms.custom_vmap import custom_vmap
from psg.transforms.registry import register_vmap
from psg.transforms.sequential import sequential_vmap
from psg.transforms.weights import attach_factors, shared_weight

__all__ = [
    "PsgError",
    "attach_factors",
    "custom_vjp",
    "custom_vmap",
    "explain",
    "factors",
    "grad",
    "grad_and_value",
    "per_sample_grads",
    "register_vmap",
    "sequential_vmap",
    "shared_weight",
    "vmap",
]

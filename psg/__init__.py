"""Fast, exact per-sample gradients for any PyTorch model. The names in `__all__` are the whole public API."""

from psg import factors
from psg import rules as _rules  # noqa: F401  (registers the built-in rules)
from psg._errors import PsgError
from psg._explain import explain
from psg._per_sample import per_sample_grads
from psg.transforms.registry import register_vmap
from psg.transforms.weights import attach_factors, shared_weight

__all__ = ["PsgError", "attach_factors", "explain", "factors", "per_sample_grads", "register_vmap", "shared_weight"]

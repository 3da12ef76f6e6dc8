"""Keeps torch's fp32 products at full precision, since TF32 or bf16 would break the clipping bound."""

import threading
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_SETTINGS = (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv)


class _FullPrecision:
    """The settings are global. So the first thread to enter raises them, and the last to leave puts them back."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._lowered: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._lowered = [(s, value) for s in _SETTINGS if (value := s.fp32_precision) in ("tf32", "bf16")]
                for setting, _ in self._lowered:
                    setting.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                for setting, value in self._lowered:
                    # "none" inherits a setting for all backends, and keeps following it.
                    setting.fp32_precision = "none"
                    if setting.fp32_precision != value:
                        setting.fp32_precision = value


full_precision = _FullPrecision()

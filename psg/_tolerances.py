"""How far rounding alone may set two results apart, as a share of their size."""

import torch

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

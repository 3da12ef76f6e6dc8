"""Dropout that is switched off, which models are full of. Such a call is spared the watch on the generators."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from psg.transforms.ops import IDLE


def _drops_nothing(input: Tensor, p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
    return not inplace and type(p) in (float, int) and (p == 0 or (training is False and 0 < p <= 1))


def _attends_without_dropout(*args: Any, dropout_p: Any = 0.0, **options: Any) -> bool:
    rate = args[4] if len(args) > 4 else dropout_p
    return type(rate) in (float, int) and rate == 0


IDLE[F.dropout] = _drops_nothing
IDLE[F.scaled_dot_product_attention] = _attends_without_dropout

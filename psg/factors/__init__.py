"""Factors: per-sample gradients in unexpanded form, for rules to yield through `psg.attach_factors`.

Only the constructors and `.shape` are public.
"""

from psg.factors._affine import normalized
from psg.factors._channel_sum import ChannelSum
from psg.factors._outer import Outer
from psg.factors._patches import Patches
from psg.factors._rows import Rows

__all__ = ["ChannelSum", "Outer", "Patches", "Rows", "normalized"]

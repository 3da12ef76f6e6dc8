"""DP-SGD, and the three parts that it is made of. docs/privacy.md states the guarantee."""

from psg.dp._accounting import Accountant, calibrate
from psg.dp._dpsgd import DPSGD
from psg.dp._noise import GaussianNoise
from psg.dp._sampling import PoissonSampler

__all__ = ["DPSGD", "Accountant", "GaussianNoise", "PoissonSampler", "calibrate"]

"""Finds the Python and NumPy generators that code may draw from. vmap would give all samples one draw."""

import gc
import random
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LIBRARIES = ("torch", "builtins")


def near(functions: Iterable[Any], classes: Iterable[type]) -> list[Any]:
    """Those in the functions' closures, and among the globals where they and the classes are defined."""
    bases = {base for kind in classes if not _is_library(kind.__module__) for base in kind.__mro__}
    homes = [vars(sys.modules[base.__module__]) for base in bases if base.__module__ in sys.modules]
    values: list[Any] = []
    pending, seen = [function for function in functions if type(function) is FunctionType], set()
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            homes.append(function.__globals__)
            values += (inner := gc.get_referents(*function.__closure__ or ()))
            pending += [value for value in inner if type(value) is FunctionType]
    for home in {id(home): home for home in homes}.values():
        if not _is_library(name := home.get("__name__", "")) and not name.startswith("psg."):
            values += home.values()
    # One that draws from the system has no state to watch, and merely being about must not force the loop.
    kinds = {k for k in set(map(type, values)) if issubclass(k, GENERATORS) and not issubclass(k, random.SystemRandom)}
    return [value for value in values if type(value) in kinds] if kinds else []


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES

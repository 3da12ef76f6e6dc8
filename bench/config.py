"""Read and check a benchmark config."""

import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VERSION = 1

_TEXT_SIZES = ("vocabulary", "length", "width", "layers", "heads")
MODEL_SIZES = {
    "mlp": ("inputs", "width", "layers"),
    "cnn": (),
    "resnet": ("image_size", "blocks_per_stage"),
    "vit": ("image_size", "patch_size", "width", "layers", "heads"),
    "gpt2": _TEXT_SIZES,
    "bert": _TEXT_SIZES,
}
# Text needs a token to predict or to pad, and a real token beside the padding token.
_LEAST_SIZE = {"length": 2, "vocabulary": 2}


class ConfigError(ValueError):
    """A config cannot be read, or holds something that the suite cannot run."""


@dataclass(frozen=True)
class Timing:
    min_rounds: int
    max_rounds: int
    seconds: float


@dataclass(frozen=True)
class WorkloadSpec:
    model: str
    batch_size: int
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class Config:
    path: Path
    device: str
    seed: int
    timing: Timing
    workloads: Mapping[str, WorkloadSpec]

    def workload(self, name: str) -> WorkloadSpec:
        if name not in self.workloads:
            raise ConfigError(f"{self.path}: no workload {name!r}; it has {', '.join(self.workloads)}")
        return self.workloads[name]


def load_config(path: str | Path) -> Config:
    """Read a TOML config. A `ConfigError` names the file and the key at fault."""
    path = Path(path)
    try:
        # Windows editors write a byte-order mark, which tomllib rejects.
        return _parse(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path}: not valid TOML in UTF-8: {error}") from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse(path: Path, top: dict[str, Any]) -> Config:
    # The version comes first, because another version's keys would be reported as unknown.
    if "version" in top and _integer(top["version"], "version") != VERSION:
        raise ConfigError(f"version is {top['version']}, but this suite reads version {VERSION}")
    _check_keys(top, "", ("version", "device", "seed", "timing", "workloads"))
    workloads = _table(top["workloads"], "workloads")
    if not workloads:
        raise ConfigError("workloads is empty; add a table such as [workloads.mlp]")
    return Config(
        path=path,
        device=_choice(top["device"], "device", ("cpu", "cuda")),
        seed=_integer(top["seed"], "seed", least=0),
        timing=_parse_timing(_table(top["timing"], "timing")),
        workloads={name: _parse_workload(table, f"workloads.{name}") for name, table in workloads.items()},
    )


def _parse_timing(table: dict[str, Any]) -> Timing:
    _check_keys(table, "timing.", ("min_rounds", "max_rounds", "seconds"))
    min_rounds = _integer(table["min_rounds"], "timing.min_rounds")
    max_rounds = _integer(table["max_rounds"], "timing.max_rounds", least=min_rounds)
    seconds = table["seconds"]
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise ConfigError(f"timing.seconds must be a positive, finite number, got {seconds!r}")
    return Timing(min_rounds, max_rounds, seconds)


def _parse_workload(value: object, where: str) -> WorkloadSpec:
    table = _table(value, where)
    if "model" not in table:
        raise ConfigError(f"missing key {where}.model")
    model = _choice(table["model"], f"{where}.model", tuple(MODEL_SIZES))
    _check_keys(table, f"{where}.", ("model", "batch_size", *MODEL_SIZES[model]))
    sizes = {key: _integer(table[key], f"{where}.{key}", _LEAST_SIZE.get(key, 1)) for key in MODEL_SIZES[model]}
    for whole, part in (("width", "heads"), ("image_size", "patch_size")):
        if part in sizes and sizes[whole] % sizes[part]:
            raise ConfigError(f"{where}.{whole} ({sizes[whole]}) must be a multiple of {part} ({sizes[part]})")
    return WorkloadSpec(model, _integer(table["batch_size"], f"{where}.batch_size"), sizes)


def _check_keys(table: dict[str, Any], prefix: str, expected: Collection[str]) -> None:
    for key in table:
        if key not in expected:
            raise ConfigError(f"unknown key {prefix}{key}; the keys here are {', '.join(expected)}")
    for key in expected:
        if key not in table:
            raise ConfigError(f"missing key {prefix}{key}")


def _table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a table, got {value!r}")
    return value


def _integer(value: object, where: str, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise ConfigError(f"{where} must be an integer of at least {least}, got {value!r}")
    return value


def _choice(value: Any, where: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ConfigError(f"{where} must be one of {', '.join(choices)}, got {value!r}")
    return value

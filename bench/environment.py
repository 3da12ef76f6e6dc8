"""The machine, the settings and the releases behind a figure."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from psg._version import VERSION

_PACKAGES = ("psg-torch", "torch", "triton", "opacus", "transformers", "peft", "timm", "torchvision")


def environment(device: str) -> dict[str, Any]:
    """Plain values, ready for JSON. `device` is such as "cpu", "cuda" or "cuda:1"."""
    on_gpu = torch.device(device).type == "cuda"
    versions = {"python": platform.python_version(), **{package: _version(package) for package in _PACKAGES}}
    if on_gpu:
        versions |= {"cuda": str(torch.version.cuda or torch.version.hip), "cudnn": str(torch.backends.cudnn.version())}
    return {
        "device": device,
        "processor": torch.cuda.get_device_name(device) if on_gpu else cpu_name(),
        "threads": torch.get_num_threads(),
        "glibc_tunables": os.environ.get("GLIBC_TUNABLES") or None,
        "triton_interpreter": os.environ.get("TRITON_INTERPRET") == "1",
        "versions": versions,
    }


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def _version(package: str) -> str:
    if package == "psg-torch":
        return VERSION
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"

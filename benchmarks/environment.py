"""The hardware and versions that a figure was measured with."""

import datetime
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

import pyg_sage_ext

_PACKAGES = ("torch", "torch-geometric", "numba", "pyg-lib", "torch-scatter", "torch-sparse")


def environment(device: torch.device | str = "cpu") -> dict[str, str]:
    """The columns that every row of results carries."""
    hardware = (
        f"{_processor()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"threads: {torch.get_num_threads()}, {platform.system()}"
    )
    packages: tuple[str, ...] = _PACKAGES
    if torch.device(device).type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, {hardware}"
        packages += ("triton",)
    versions = [f"pyg_sage_ext {pyg_sage_ext.__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {found.version}" for name in packages for found in _installed(name)]
    today = datetime.date.today().isoformat()
    return {"hardware": hardware, "versions": ", ".join(versions), "date": today}


def _installed(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]


def _processor() -> str:
    """With its family and model, since a virtual machine may give many generations one name."""
    path = Path("/proc/cpuinfo")
    about = dict(re.findall(r"^(.+?)\t*: (.*)", path.read_text(), re.M)) if path.exists() else {}
    if {"model name", "cpu family", "model"} <= about.keys():
        return f"{about['model name']}, family {about['cpu family']} model {about['model']}"
    return platform.processor() or platform.machine()

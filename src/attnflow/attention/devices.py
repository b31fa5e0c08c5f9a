"""Choosing where a model runs."""

import re

import torch

from attnflow.errors import SettingsError


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA, then MPS, then the CPU. A device that is named must exist."""
    if name == "auto":
        return torch.device(available_devices()[0])
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", str(name)):
        raise SettingsError(f"--device is auto, cpu, cuda, cuda:N or mps; not {name!r}.")
    devices = available_devices()
    wanted = "cuda:0" if str(name) == "cuda" else str(name)
    if wanted not in devices:
        raise SettingsError(
            f"PyTorch sees no device {name} here; choose from {', '.join(devices)}."
        )
    return torch.device(wanted)


def available_devices() -> list[str]:
    """Best first."""
    gpus = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if torch.cuda.is_available()
        else []
    )
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()

"""Describing a device, and putting it under strain."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from attnflow.attention.devices import release_memory


def describe(device: torch.device) -> str:
    card = f"{platform.machine()}, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        card = f"{found.name}, {found.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return f"{device}: {card}; torch {torch.__version__}, transformers {transformers.__version__}"


def memory_in_use(device: torch.device) -> int:
    """The bytes of live tensors; 0 where the device does not count them."""
    release_memory(device)
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def take_peak_memory(device: torch.device) -> int:
    """The peak of `memory_in_use` since the last call."""
    if device.type != "cuda":
        return 0
    peak = torch.cuda.max_memory_allocated(device)
    release_memory(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


@contextmanager
def careless_precision(device: torch.device) -> Iterator[None]:
    """Turn on TF32 and autocast, as a caller may have."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(device.type):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextmanager
def scarce_memory(device: torch.device, room: int) -> Iterator[None]:
    """Leave about `room` bytes free. Only CUDA's memory can be capped: elsewhere, a hook makes a
    layer with a large output ask for more memory than any machine has.
    """

    def overreach(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.nbytes > room // 256:
            torch.empty(1 << 60, dtype=torch.uint8)

    if device.type != "cuda":
        with torch.nn.modules.module.register_module_forward_hook(overreach):
            yield
        return
    release_memory(device)
    whole = torch.cuda.get_device_properties(device).total_memory
    allowed = torch.cuda.memory_reserved(device) + room
    torch.cuda.set_per_process_memory_fraction(min(allowed / whole, 1.0), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)

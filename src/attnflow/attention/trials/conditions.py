"""Describing a device, timing it, and putting it under strain."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from attnflow.attention.checkpoints.hub import loading
from attnflow.attention.devices import full_precision, release_memory
from attnflow.core.arrays import Ints


def describe(device: torch.device) -> str:
    card = f"{platform.machine()}, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        card = f"{found.name}, {found.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return f"{device}: {card}; torch {torch.__version__}, transformers {transformers.__version__}"


@torch.inference_mode()
def time_bare_forward(model: str, device: torch.device, ids: Ints, at_once: int = 512) -> float:
    """The seconds that transformers alone needs for these rows of ids, with fused attention."""
    with loading(model):
        network = transformers.AutoModel.from_pretrained(model).to(device)
    parts = torch.split(torch.from_numpy(ids).to(device), at_once)
    with full_precision(device):
        for some in (parts[:1], parts):  # The first round warms up.
            began = time.perf_counter()
            # Reading a number waits for the device.
            float(sum(network(part).last_hidden_state[0, 0, 0] for part in some))
    return time.perf_counter() - began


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

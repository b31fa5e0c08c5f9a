"""Choosing the device that a model runs on, and managing its memory and precision."""

import ctypes
import gc
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attnflow.core.arrays import Floats
from attnflow.errors import SettingsError, first_line

log = logging.getLogger(__name__)

_DRIVER = Path("/dev/nvidiactl")
_OLDER_WHEEL = (
    "`pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126`"
)


def choose_devices(names: str) -> list[torch.device]:
    """One device, or several GPUs with commas between, to spread a model over."""
    devices = [choose_device(name.strip()) for name in str(names).split(",")]
    if len(devices) > 1:
        if len({device for device in devices if device.type == "cuda"}) < len(devices):
            raise SettingsError(
                f"A model is spread over different GPUs, as in cuda:0,cuda:1; not {names!r}."
            )
        if find_spec("accelerate") is None:
            raise SettingsError("To spread a model over GPUs, run `pip install accelerate`.")
    return devices


def spread_over(devices: list[torch.device]) -> dict[str, Any]:
    """The keywords for `from_pretrained` to share a model's layers evenly among several GPUs."""
    if len(devices) == 1:
        return {}
    free = {device.index: torch.cuda.mem_get_info(device)[0] for device in devices}
    return {"device_map": "balanced", "max_memory": free}


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA, then MPS, then the CPU. A device that is named must exist."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(name)):
        raise SettingsError(f"--device is auto, cpu, cuda, cuda:N or mps; not {name!r}.")
    if name == "cpu":
        return torch.device(name)
    devices = available_devices()
    wanted = {"auto": devices[0], "cuda": "cuda:0"}.get(str(name), str(name))
    if wanted not in devices:
        trouble = wanted != "mps" and cuda_trouble()
        raise SettingsError(
            f"PyTorch sees no device {name} here; choose from {', '.join(devices)}."
            + f" {trouble}" * bool(trouble)
        )
    if wanted == "cpu" and (trouble := cuda_trouble()):
        _warn_once(f"{trouble} Until then, attention runs on the CPU.")
    return torch.device(wanted)


def available_devices() -> list[str]:
    """Best first."""
    with warnings.catch_warnings(action="ignore"):  # `cuda_trouble` says it better.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [f"cuda:{index}" for index in range(count) if not _too_old(index)]
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def cuda_trouble() -> str | None:
    """Why PyTorch cannot use an NVIDIA GPU that is there, and the fix."""
    build = f"PyTorch {torch.__version__}"
    if torch.version.cuda is None:
        if _DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            return f"There is an NVIDIA GPU, but {build} is built without CUDA; run {_OLDER_WHEEL}."
        return None
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()  # From the driver's own list, which needs no CUDA.
        try:
            if count:
                torch.cuda.init()  # type: ignore[no-untyped-call]
            old = [torch.cuda.get_device_name(n) for n in range(count) if _too_old(n)]
        except RuntimeError as error:
            return (
                f"{build}, built for CUDA {torch.version.cuda}, cannot start the GPU "
                f"({first_line(error).split('. ')[0]}). If the driver is older than that, update "
                f"it, or run {_OLDER_WHEEL}."
            )
    return f"The {old[0]} is too old for {build}; run {_OLDER_WHEEL}." if old else None


def _too_old(index: int) -> bool:
    built = re.findall(r"(?:sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(((int(major), int(minor)) for major, minor in built), default=None)
    return oldest is not None and torch.cuda.get_device_capability(index) < oldest


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class HostCopy(NamedTuple):
    """Numbers on their way from a device. Read `array` only after `wait` has returned."""

    array: Floats
    wait: Callable[[], None] = lambda: None

    def result(self) -> Floats:
        self.wait()
        return self.array


def copy_to_host(tensor: torch.Tensor) -> HostCopy:
    """With CUDA, the copy holds up neither this thread nor the GPU's next pass."""
    if tensor.device.type != "cuda":
        return HostCopy(tensor.cpu().numpy())
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    stream: Any = torch.cuda.Stream(tensor.device)  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        host.copy_(tensor, non_blocking=True)
    tensor.record_stream(stream)  # Or its memory could be reused before the copy ends.
    copied = stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]
    return HostCopy(host.numpy(), copied.synchronize)


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    """On the same device, unless that is MPS, which has no float64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        with suppress(RuntimeError):  # A broken GPU refuses even this.
            getattr(torch, device.type).empty_cache()


def trim_heap() -> None:
    """Return to the system what glibc keeps after loading: 380 MiB for SmolLM2-135M."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only CUDA raises `torch.OutOfMemoryError`; the CPU and MPS raise `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and bool(re.search("DefaultCPUAllocator|MPS backend out of memory", str(error)))
    )


def is_broken(device: torch.device) -> bool:
    """After some errors a GPU fails every call, for as long as the process lives."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return not isinstance(error, torch.OutOfMemoryError)
    return False


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, which the caller or an NVIDIA image may have turned on."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        for part in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            if part.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, part, "fp32_precision", part.fp32_precision)
                part.fp32_precision = "ieee"
        yield

"""Choosing the device that a model runs on, and managing its memory and precision."""

import ctypes
import gc
import logging
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from attnflow.core.arrays import Floats
from attnflow.core.arriving import Arriving
from attnflow.errors import DeviceError, NoRoomError, SettingsError, first_line

log = logging.getLogger(__name__)

_DRIVER = Path("/dev/nvidiactl")
_OLDER_WHEEL = (
    "`pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126`"
)
# These have no streams, and only one device.
_PLAIN = ("cpu", "mps")
# Only PyTorch's own allocator on CUDA raises `torch.OutOfMemoryError`. The driver, cuBLAS, cuDNN,
# MPS and the CPU raise a `RuntimeError` that says one of these.
_NO_MEMORY = re.compile("out of memory|_ALLOC(ATION)?_FAILED|DefaultCPUAllocator")


def choose_devices(names: str) -> list[torch.device]:
    """One device, or several GPUs with commas between, to spread a model over."""
    devices = [choose_device(name.strip()) for name in str(names).split(",")]
    if len(devices) > 1 and len({each for each in devices if each.type == "cuda"}) < len(devices):
        raise SettingsError(
            f"A model is spread over different GPUs, as in cuda:0,cuda:1; not {names!r}."
        )
    return devices


def placement(devices: list[torch.device]) -> dict[str, Any]:
    """The keywords for `from_pretrained` to read each weight straight onto its device, so that the
    host never holds the whole model. Several GPUs share the layers evenly.
    """
    if len(devices) == 1:
        return {} if devices[0].type == "cpu" else {"device_map": devices[0]}
    free = {device.index: torch.cuda.mem_get_info(device)[0] for device in devices}
    return {"device_map": "balanced", "max_memory": free}


@contextmanager
def outputs_left_in_place(network: torch.nn.Module) -> Iterator[None]:
    """accelerate copies a divided model's outputs to its first device. A copy of the attention or
    of a hidden state is not on the way to the logits, and so would get no gradient.
    """
    with ExitStack() as undo:
        for module in network.modules():
            hook = getattr(module, "_hf_hook", None)
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "io_same_device", False):
                    undo.callback(setattr, each, "io_same_device", True)
                    each.io_same_device = False
        yield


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


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Make this the thread's current device. Streams, events and the allocator's cache would
    otherwise start a context on GPU 0, which takes hundreds of megabytes there.
    """
    if device.type in _PLAIN:
        return nullcontext()
    return torch.get_device_module(device).device(device)  # type: ignore[no-any-return]


def copy_to_host(tensor: torch.Tensor) -> Arriving:
    """On a GPU, the copy holds up neither this thread nor the GPU's next pass."""
    device = tensor.device
    if device.type in _PLAIN:
        return Arriving.of(tensor.cpu().numpy())
    backend = torch.get_device_module(device)
    with selected(device):
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        stream = backend.Stream(device)
        stream.wait_stream(backend.current_stream(device))
        with backend.stream(stream):
            host.copy_(tensor, non_blocking=True)
        tensor.record_stream(stream)  # Or its memory could be reused before the copy ends.
        copied = stream.record_event(backend.Event(blocking=True))

    def result() -> Floats:
        try:
            with selected(device):
                copied.synchronize()
        except RuntimeError as error:
            raise DeviceError(f"{device} failed: {first_line(error)}.") from error
        return host.numpy()

    return Arriving(host.nbytes, result)


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    """On the same device, unless that is MPS, which has no float64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        with suppress(RuntimeError), selected(device):  # A broken GPU refuses even this.
            torch.get_device_module(device).empty_cache()


def trim_heap() -> None:
    """Return to the system what glibc keeps after loading: 380 MiB for SmolLM2-135M."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also if that was the error's cause."""
    if error is None:
        return False
    if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
        return True
    kinds = MemoryError | torch.OutOfMemoryError | NoRoomError
    return isinstance(error, kinds) or is_out_of_memory(error.__cause__)


@contextmanager
def may_fail() -> Iterator[None]:
    """For trying whether a model can do something. Lack of memory is no answer, and is raised."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


@contextmanager
def blaming_devices(model: str, devices: Collection[torch.device]) -> Iterator[None]:
    """Report a lack of memory or a broken device as such, and not as a fault of the model."""
    try:
        yield
    except (NoRoomError, DeviceError):
        raise
    except Exception as error:
        names, cause = ",".join(sorted(map(str, devices))), error.__cause__ or error
        if is_out_of_memory(error):
            raise NoRoomError(
                f"{model} does not fit in the free memory of {names}; free some, or choose "
                "another --device or --dtype."
            ) from None
        if any(map(is_broken, devices)):
            raise DeviceError(f"{names} does not work: {first_line(cause)}.") from None
        raise


def is_broken(device: torch.device) -> bool:
    """After some errors a GPU fails every call, for as long as the process lives."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return not is_out_of_memory(error)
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

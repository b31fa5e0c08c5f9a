"""Two stand-in GPUs, `sim:0` and `sim:1`, which compute on the CPU under CUDA's rules.

- Tensors of different devices cannot be mixed, and NumPy cannot read a device's tensor.
- A `non_blocking` copy to the host leaves rubbish there until its event has been waited for.
- A backward pass runs on the device's own thread, unless the caller forbids that.
- Each thread has a current device, at first 0. Leaving a stream or waiting for an event takes a
  context, and so memory, on that device. `contexts` lists the devices that have one.

Importing this changes PyTorch for good, through its private API. Do so in a process of its own.
That process aborts if a gradient's hook raises.
"""

import threading
import time
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch

TYPE = "sim"
contexts = set()
late_copies = []  # The size of each.

aten = torch.ops.aten
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_LATE_SECONDS = 0.05  # Long enough for a reader that does not wait to come first.
_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.tril_indices.default),
)
# These take their indices from the host too.
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class _Thread(threading.local):
    def __init__(self):
        self.device, self.stream = 0, None


_thread = _Thread()


class _Event:
    def __init__(self, blocking=False):
        self.copies = []

    def synchronize(self):
        contexts.add(_thread.device)
        time.sleep(_LATE_SECONDS * any(host.numel() > 1 for host, _ in self.copies))
        while self.copies:
            host, numbers = self.copies.pop()
            host.numpy()[...] = numbers.numpy()


class _Stream:
    def __init__(self, device):
        self.device, self.copies = device, []

    def wait_stream(self, other):
        assert other.device == self.device

    def record_event(self, event):
        event.copies, self.copies = self.copies, []
        return event


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    Event, Stream, current_stream = _Event, _Stream, _Stream

    def device_count(self):
        return 2

    def current_device(self):
        return _thread.device

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def empty_cache(self):
        contexts.add(_thread.device)

    @contextmanager
    def device(self, device):
        before, _thread.device = _thread.device, device.index
        try:
            yield
        finally:
            _thread.device = before

    @contextmanager
    def stream(self, stream):
        _thread.stream = stream
        try:
            yield
        finally:
            _thread.stream = None
            contexts.add(_thread.device)


class _Remote(torch.Tensor):
    """A tensor of a stand-in device. Its `numbers` are a tensor on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers, device):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, numbers.shape, dtype=numbers.dtype, device=device, **layout
        )
        tensor.numbers = numbers
        contexts.add(device.index)
        return tensor

    def __repr__(self):
        return f"{self.numbers} on {self.device}"

    def __format__(self, form):
        return format(self.numbers, form)

    def tolist(self):
        return self.numbers.tolist()

    def data_ptr(self):  # accelerate tells tied weights apart by it.
        return self.numbers.data_ptr()

    def record_stream(self, stream):
        assert stream.device == self.device

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if _is_composite(operation):  # In inference mode, PyTorch leaves these whole.
                return operation._op_dk(_COMPOSITE, *args, **(kwargs or {}))
            return _compute(operation, *args, **(kwargs or {}))


@cache
def _is_composite(operation):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE)


def _compute(operation, /, *args, **kwargs):
    if operation is aten.copy_.default:
        return _copy(*args, **kwargs)
    device = _device_of(operation, args, kwargs)
    given, named = _on_cpu(args), {name: _on_cpu(value) for name, value in kwargs.items()}
    if operation is aten.histc.default:  # Only CUDA's takes whole numbers.
        given = (given[0].float(), *given[1:])
    if operation._schema.is_mutable:
        operation(*given, **named)
        if torch.Tag.inplace_view in operation.tags and args[0].shape != given[0].shape:
            with no_dispatch():
                operation(*args, **kwargs)
        return kwargs.get("out", args[0])
    # A view is an inference tensor exactly if its base is.
    inference = args[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(inference):
        found = operation(*given, **named)
        return found if device.type == "cpu" else _on_device(found, device)


def _device_of(operation, args, kwargs):
    """Where an operation's result belongs. Raises as CUDA does if its tensors are apart."""
    indexing = operation.overloadpacket in _INDEXING
    operands = (args[0], *args[2:]) if indexing else (*args, *kwargs.values())
    devices = {each.device for each in _tensors(operands) if each.ndim or not each.is_cpu}
    if operation._schema.is_mutable and torch.is_tensor(args[0]):
        devices.add(args[0].device)
    if indexing:
        devices |= {each.device for each in args[1] if isinstance(each, _Remote)}
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operation} got {devices}"
        )
    device = kwargs.get("device") or devices.pop()
    return torch.device(TYPE, _thread.device) if device == torch.device(TYPE) else device


# PyTorch's `tree_leaves` and `tree_map` do what these three do, but take longer than the operation.
def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


def _on_cpu(value):
    if type(value) in (list, tuple):
        return type(value)(map(_on_cpu, value))
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.numbers if isinstance(value, _Remote) else value


def _on_device(value, device):
    if type(value) in (list, tuple):
        return type(value)(_on_device(each, device) for each in value)
    return _Remote(value, device) if isinstance(value, torch.Tensor) else value


def _copy(target, source, non_blocking=False):
    if non_blocking and target.device.type == "cpu":
        target.fill_(0.25)  # Rubbish that could be attention.
        _thread.stream.copies.append((target, source.numbers.clone()))
        late_copies.append(source.nbytes)
    else:
        _on_cpu(target).copy_(_on_cpu(source))
    return target


def _unpinned(*size, pin_memory=False, _empty=torch.empty, **options):
    return _empty(*size, **options)


backend_registration._setup_privateuseone_for_python_backend(TYPE, _Backend())
_kernels = torch.library.Library("aten", "IMPL")
for _factory in _FACTORIES:
    _kernels.impl(_factory, lambda *a, _f=_factory, **k: _compute(_f, *a, **k), "PrivateUse1")
# `torch.tensor` and indexing by a list copy with the dispatch to Python turned off.
_kernels.impl("_copy_from", lambda source, target, *_: _copy(target, source), "PrivateUse1")
torch.empty, torch.accelerator.empty_cache = _unpinned, torch.sim.empty_cache

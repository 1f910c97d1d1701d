"""A stand-in for a CUDA GPU, whose operations take no time, and which counts what the host asks of it.

Its tensors are on torch's meta device, so they have shapes and no values. What comes back to the host is made
up, but for indices: those are really computed, from random scores, so that experts get their tokens.
"""

import importlib
import threading
import time
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ggufsmith.kernels import backends
from ggufsmith.kernels.checks import CheckResult
from ggufsmith.kernels.gpu.cuda import limits_of
from ggufsmith.kernels.gpu.device import KernelDevice
from ggufsmith.kernels.gpu.encoder import GpuEncoder

aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten.new_empty_strided}
_MOST_REAL_VALUES = 1 << 22  # in an operand from which indices are computed
_MOST_TYPES = 32
_CALIBRATING_CALLS = 1000
_INDEX_TYPES = torch.int32, torch.int64


def _on_device(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_meta]


def _made_up(x):
    """Values for a tensor on the device. A short vector falls, as the costs of ever larger types do."""
    if hasattr(x, "indices_on_host"):
        return x.indices_on_host
    if x.is_floating_point() and x.ndim == 1 and len(x) <= _MOST_TYPES:
        return (0.5 ** torch.arange(len(x))).to(x.dtype)
    return torch.ones(x.shape, dtype=x.dtype)


def _operand_on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not (isinstance(x, torch.Tensor) and x.is_meta):
        return x
    return torch.rand(x.shape, dtype=x.dtype) if x.is_floating_point() else _made_up(x)


class StandIn(KernelDevice):
    """`counts` has its "launches", the "waits" for it, the bytes "up" and "down", and its "own seconds"."""

    name = "cuda"
    description = "a stand-in device"
    queues_downloads = True

    def __init__(self, memory):
        super().__init__()
        self.limits = limits_of(89, 99 << 10, 128)
        self.counts = Counter()
        self.peak_bytes = 0
        self._memory = memory
        self._bytes_in_use = 0
        self._storages = weakref.WeakSet()
        self._lock = threading.RLock()
        self._this_thread = threading.local()

    def count(self, name, amount=1):
        with self._lock:
            self.counts[name] += amount

    def count_own(self, seconds):
        self.count("own seconds", seconds)
        if threading.current_thread() is threading.main_thread():
            self.count("own main seconds", seconds)

    @property
    def is_pretending(self):
        return getattr(self._this_thread, "is_pretending", False)

    @contextmanager
    def pretending(self):
        """A block of the stand-in's own work, whose time a real device would not take from the host."""
        start = time.thread_time()
        self._this_thread.is_pretending = True
        try:
            yield
        finally:
            self._this_thread.is_pretending = False
            self.count_own(time.thread_time() - start)

    def note_allocated(self, x):
        storage = x.untyped_storage()
        with self._lock:
            if storage not in self._storages:
                self._storages.add(storage)
                self._change_use(storage.nbytes())
                weakref.finalize(storage, self._change_use, -storage.nbytes())
        return x

    def _change_use(self, amount):
        with self._lock:
            self._bytes_in_use += amount
            self.peak_bytes = max(self.peak_bytes, self._bytes_in_use)

    def _pin(self, x):
        """Copies a tensor, as the host must to have it in pinned memory. torch reuses such memory too."""
        pinned = getattr(self._this_thread, "pinned", None)
        if pinned is None or len(pinned) < x.nbytes:
            pinned = torch.empty(x.nbytes, dtype=torch.uint8)
            self._this_thread.pinned = pinned
        with torch.inference_mode():
            pinned[: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
        self.count("launches")
        self.count("up", x.nbytes)

    def to_device(self, x):
        if x.is_meta:
            return x
        self._pin(x)
        with self.pretending():
            on_device = self.note_allocated(torch.empty(x.shape, dtype=x.dtype, device="meta"))
            if x.dtype in _INDEX_TYPES:
                on_device.indices_on_host = x.clone()
            return on_device

    def upload_rows(self, shape, tiles):
        for tile in tiles:
            self._pin(tile)
        with self.pretending():
            return self.note_allocated(torch.empty(shape, dtype=torch.uint8, device="meta"))

    def start_download(self, x):
        self.count("launches")
        self.count("down", x.nbytes)
        with self.pretending():
            return _made_up(x)

    def synchronize(self):
        self.count("waits")

    def free_memory(self):
        return self._memory

    def launch(self, program, kernel, grid, *arguments):
        self.count("launches")


class _Operations(TorchDispatchMode):
    """Counts torch's operations on the stand-in, and does those that the meta device cannot."""

    def __init__(self, device):
        super().__init__()
        self._device = device
        self._seconds_to_intercept = 0

    def calibrate(self):
        """Measures what it takes torch to bring an operation here, which is the stand-in's time too."""
        x = torch.empty(1, device="meta")
        own_before = self._device.counts["own seconds"]
        start = time.thread_time()
        for _ in range(_CALIBRATING_CALLS):
            x.view(1)
        seconds = time.thread_time() - start - (self._device.counts["own seconds"] - own_before)
        self._device.count_own(seconds)
        self._seconds_to_intercept = seconds / _CALIBRATING_CALLS

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._device.is_pretending:
            return operation(*args, **kwargs)
        with self._device.pretending():
            if _on_device(args) or str(kwargs.get("device")) == "meta":
                self._device.count_own(self._seconds_to_intercept)
                return self._run(operation, args, kwargs)
        return operation(*args, **kwargs)

    def _run(self, operation, args, kwargs):
        device = self._device
        operands = tree_leaves((args, kwargs))
        kind = operation.overloadpacket
        goes_to_host = any(isinstance(x, torch.device) and x.type == "cpu" for x in operands)
        is_scalar_read = kind in (aten.item, aten.is_nonzero, aten._local_scalar_dense)
        if (goes_to_host and kind in (aten.to, aten._to_copy)) or is_scalar_read:
            device.count("waits")
            device.count("down", args[0].nbytes)
            return operation(_made_up(args[0]), *args[1:], **kwargs)
        if any(isinstance(x, torch.Tensor) and not x.is_meta and x.ndim for x in operands):
            device.count("waits")  # for a copy from pageable memory

        result = operation(*args, **kwargs)
        outputs = _on_device(result)
        inputs = {id(x.untyped_storage()) for x in _on_device(operands)}
        is_view = all(id(x.untyped_storage()) in inputs for x in outputs) and not operation._schema.is_mutable
        if not is_view and kind not in _ALLOCATIONS:
            device.count("launches")
        for x in outputs:
            device.note_allocated(x)

        gives_indices = any(x.dtype in _INDEX_TYPES for x in outputs)
        if gives_indices and all(x.numel() <= _MOST_REAL_VALUES for x in _on_device((operands, outputs))):
            real = operation(*tree_map(_operand_on_host, args), **tree_map(_operand_on_host, kwargs))
            for x, values in zip(outputs, tree_leaves(real), strict=True):
                if x.dtype in _INDEX_TYPES:
                    x.indices_on_host = values
        return result


@contextmanager
def standing_in(memory):
    """A block in which `--device cuda` is a stand-in with that many bytes free. It passes every check."""
    device = StandIn(memory)
    with device.pretending():
        importlib.import_module("torch._dynamo")  # as a dispatch mode would at its first use
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(backends, "_checked", return_value=(device, CheckResult())))
        stack.enter_context(mock.patch.object(GpuEncoder, "confirm", return_value=True))
        stack.enter_context(_Operations(device)).calibrate()
        yield device

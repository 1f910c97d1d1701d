"""Tensors that behave as if they were on a GPU, so that code which forgets a transfer fails here too."""

import threading
from collections import defaultdict

import torch
from torch.utils._pytree import tree_leaves

from emulator import graphs

# These wait for the device, for a value or for the size of their result.
_WAITING = {
    *("cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "masked_select", "unique", "unique_consecutive", "bincount"),
}


def _check_capture(name, args, kwargs):
    """Refuses what a CUDA graph cannot hold."""
    tensors = [x for x in tree_leaves((args[1:], kwargs)) if torch.is_tensor(x)]
    if name in _WAITING or (name == "repeat_interleave" and tensors and "output_size" not in kwargs):
        graphs.forbid(f"the wait of {name}")
    if name == "__getitem__" and any(x.dtype == torch.bool for x in tensors):
        graphs.forbid("the wait of a boolean index")
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        if any(isinstance(x, list) for x in indices) or not all(isinstance(x, OnDevice) for x in tensors):
            graphs.forbid("an upload of indices or values")


def _with_gradient_on_device(hook, kind):
    """autograd hands a hook a plain gradient, and turns subclasses off while it runs."""

    def on_device(gradient):
        with torch._C._EnableTorchFunction():
            return hook(gradient.as_subclass(kind))

    return on_device


class OnDevice(torch.Tensor):
    is_cuda = True

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if graphs.current.capture:
            _check_capture(name, args, kwargs or {})
        if name == "cpu":
            return args[0].as_subclass(torch.Tensor).clone()
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the device cannot become an array")
        if name == "register_hook":
            args = args[0], _with_gradient_on_device(args[1], cls)
        operands = tree_leaves((args, kwargs))
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], cls):
            operands = []  # torch moves indices and assigned values itself
        devices = {type(x) for x in operands if isinstance(x, OnDevice) or (torch.is_tensor(x) and x.ndim)}
        if len(devices) > 1:
            raise RuntimeError(f"{name} was given tensors on two devices")
        if name == "mm" and kwargs and "out_dtype" in kwargs:  # which torch has only for CUDA
            assert (args[0].dtype, args[1].dtype, kwargs) == (
                torch.half,
                torch.half,
                {"out_dtype": torch.float32},
            )
            return args[0].float() @ args[1].float()
        result = super().__torch_function__(func, types, args, kwargs)
        if func == torch.Tensor.grad.__get__ and result is not None:
            return result.as_subclass(cls)
        if isinstance(result, cls):
            plain = result.as_subclass(torch.Tensor)
            if plain.dtype == torch.float64:
                raise TypeError("Metal has no float64")
            if name == "new_empty":  # what no kernel writes is not a number
                plain.view(-1).view(torch.uint8).fill_(255)
        return result


class OnSecondDevice(OnDevice):
    pass


def to_device(x, index=0):
    kind = (OnDevice, OnSecondDevice)[index]
    if type(x) is kind:
        return x
    graphs.forbid("an upload from a temporary")
    return x.as_subclass(torch.Tensor).clone().as_subclass(kind)


class Downloads:
    """Copies to the host that arrive only when their device is waited for. Until then they hold NaN."""

    def __init__(self):
        self._pending = defaultdict(list)  # by device
        self._lock = threading.Lock()

    def start(self, index, x):
        assert type(x) is (OnDevice, OnSecondDevice)[index], "the tensor is not on that device"
        graphs.forbid("a download to a temporary")
        on_host = torch.empty(x.shape, dtype=x.dtype)
        on_host.view(-1).view(torch.uint8).fill_(0 if x.dtype == torch.bool else 255)
        with self._lock:
            self._pending[index].append((on_host, x.as_subclass(torch.Tensor).clone()))
        return on_host

    def complete(self, index):
        graphs.forbid("a wait")
        with self._lock, torch.inference_mode():
            for on_host, values in self._pending.pop(index, []):
                on_host.copy_(values)


def keep_in_backward(monkeypatch, function):
    """autograd hands a function plain gradients, and turns subclasses off while it runs."""
    backward = function.backward

    def on_device(context, gradient):
        with torch._C._EnableTorchFunction():
            return backward(context, gradient.as_subclass(context.kind))

    def forward(context, x, *rest, original=function.forward):
        context.kind = type(x)
        return original(context, x, *rest)

    monkeypatch.setattr(function, "forward", staticmethod(forward))
    monkeypatch.setattr(function, "backward", staticmethod(on_device))

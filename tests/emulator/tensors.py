"""Tensors that behave as if they were on a GPU, so that code which forgets a transfer fails here too."""

import threading
from collections import defaultdict

import torch
from torch.utils._pytree import tree_leaves


def _with_gradient_on_device(hook, kind):
    """autograd hands a hook a plain gradient, and turns subclasses off while it runs."""

    def on_device(gradient):
        with torch._C._EnableTorchFunction():
            return hook(gradient.as_subclass(kind))

    return on_device


class OnDevice(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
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
    return x if type(x) is kind else x.as_subclass(torch.Tensor).clone().as_subclass(kind)


class Downloads:
    """Copies to the host that arrive only when their device is waited for. Until then they hold NaN."""

    def __init__(self):
        self._pending = defaultdict(list)  # by device
        self._lock = threading.Lock()

    def start(self, index, x):
        assert type(x) is (OnDevice, OnSecondDevice)[index], "the tensor is not on that device"
        on_host = torch.empty(x.shape, dtype=x.dtype)
        on_host.view(-1).view(torch.uint8).fill_(0 if x.dtype == torch.bool else 255)
        with self._lock:
            self._pending[index].append((on_host, x.as_subclass(torch.Tensor).clone()))
        return on_host

    def complete(self, index):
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

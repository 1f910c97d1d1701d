"""Tensors that behave as if they were on a GPU, so that code which forgets a transfer fails here too."""

import torch
from torch.utils._pytree import tree_leaves


def _with_gradient_on_device(hook):
    """autograd hands a hook a plain gradient, and turns subclasses off while it runs."""

    def on_device(gradient):
        with torch._C._EnableTorchFunction():
            return hook(gradient.as_subclass(OnDevice))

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
            args = args[0], _with_gradient_on_device(args[1])
        operands = tree_leaves((args, kwargs))
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], cls):
            operands = []  # torch moves indices and assigned values itself
        if any(type(x) is torch.Tensor and x.ndim for x in operands):
            raise RuntimeError(f"{name} was given tensors on two devices")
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


def to_device(x):
    return x if isinstance(x, OnDevice) else x.clone().as_subclass(OnDevice)


def keep_in_backward(monkeypatch, function):
    """autograd hands a function plain gradients, and turns subclasses off while it runs."""
    backward = function.backward

    def on_device(context, gradient):
        with torch._C._EnableTorchFunction():
            return backward(context, gradient.as_subclass(OnDevice) if context.on_device else gradient)

    def forward(context, x, *rest, original=function.forward):
        context.on_device = isinstance(x, OnDevice)
        return original(context, x, *rest)

    monkeypatch.setattr(function, "forward", staticmethod(forward))
    monkeypatch.setattr(function, "backward", staticmethod(on_device))

"""A stand-in for CUDA graphs, with their rules.

A capture does none of its work. A replay runs no Python of the captured code: it repeats the same operations
on the same memory, with the scalars of the capture, and keeps no input alive.
"""

import threading
import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class CaptureError(RuntimeError):
    pass


class _Current(threading.local):
    """What each thread has made current."""

    device = 0
    stream = None  # the default one
    capture = None


current = _Current()


class Stream:
    def __init__(self, index, address=None):
        self.index = index
        self.cuda_stream = id(self) if address is None else address


def current_stream(index):
    return current.stream if current.stream and current.stream.index == index else Stream(index, 0)


@contextmanager
def _setting(name, value):
    earlier = getattr(current, name)
    setattr(current, name, value)
    try:
        yield
    finally:
        setattr(current, name, earlier)


def on_device(index):
    return _setting("device", index)


def on_stream(stream):
    return _setting("stream", stream)


def forbid(action):
    """Spoils this thread's capture, if it has one."""
    if current.capture:
        current.capture.is_spoiled = True
        raise CaptureError(f"{action} is not permitted when stream is capturing")


def _storages(tree):
    return [x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x)]


class _Address:
    """Where a tensor lay, without keeping its memory."""

    def __init__(self, x):
        self._storage = weakref.ref(x.untyped_storage())
        self._dtype = x.dtype
        self._layout = x.storage_offset(), x.shape, x.stride()

    def tensor(self):
        storage = self._storage()
        if storage is None:
            raise CaptureError("a replay reads memory that was freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class _Recorder(TorchDispatchMode):
    """Notes torch's operations. It runs those that make a tensor, for its shape, and skips the others."""

    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            self._graph.add(lambda args, kwargs: func(*args, **kwargs), args, kwargs)
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        given = _storages((args, kwargs))
        made = [x for x in _storages(result) if not any(x is other for other in given)]
        if made:  # and otherwise it is a view
            self._graph.pool += made

            def repeat(args, kwargs, targets):
                for target, value in zip(targets, tree_leaves(func(*args, **kwargs)), strict=True):
                    target.copy_(value)

            self._graph.add(repeat, args, kwargs, tree_leaves(result))
        return result


class Graph:
    """torch.cuda.CUDAGraph"""

    def __init__(self):
        self.pool = []  # the memory that was allocated in the capture
        self.is_spoiled = False
        self._nodes = []
        self._recorder = None

    def add(self, function, *arguments):
        self._nodes.append((function, tree_map_only(torch.Tensor, _Address, arguments)))

    def capture_begin(self, capture_error_mode):
        assert capture_error_mode == "thread_local", "other threads may be reading ahead"
        assert current.capture is None
        if current_stream(current.device).cuda_stream == 0:
            raise CaptureError("CUDA graphs must be captured on a non-default stream")
        self.stream = current.stream
        current.capture = self
        self._recorder = _Recorder(self)
        self._recorder.__enter__()

    def capture_end(self):
        assert current.stream is self.stream
        self._recorder.__exit__(None, None, None)
        self._recorder = None
        current.capture = None
        if self.is_spoiled:
            raise CaptureError("operation failed due to a previous error during capture")
        for storage in self.pool:  # nothing has been computed yet
            storage.fill_(255)

    def replay(self):
        forbid("a replay")
        assert not self.is_spoiled
        with torch.inference_mode():
            for function, arguments in self._nodes:
                function(*tree_map_only(_Address, _Address.tensor, arguments))

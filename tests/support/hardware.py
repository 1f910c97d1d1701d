"""Runs cases on a real GPU, in a process that is replaced after each failure: an illegal access spoils all
that follows it in the same one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from ggufsmith.kernels import backends
from ggufsmith.kernels.self_check import with_two_processors
from support.op_cases import EVERY_CASE, assert_close


@cache
def _gpu(name):
    return backends.open_device(name or "cpu")


def check_on_hardware(name, index, narrow):
    """Checks one case on the named GPU or, without a name, on the CPU."""
    case = EVERY_CASE[index]
    device = _gpu(name)
    if narrow and not device.without_kernels:
        device = with_two_processors(device)
    assert_close(case, backends.make_ops(device, 1, case.rounding))


class Isolated:
    def __init__(self):
        self._pool = None

    def __call__(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None

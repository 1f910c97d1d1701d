"""Runs cases on a real GPU, in a process that is replaced after each failure: an illegal access spoils all
that follows it in the same one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from ggufsmith.kernels import backends
from support.op_cases import EVERY_CASE, assert_close


@cache
def _gpu(name):
    return backends.GPUS[name]()


def check_on_hardware(name, index, narrow):
    """Without the name of a GPU, on the CPU."""
    case, gpu = EVERY_CASE[index], name and _gpu(name)
    assert_close(case, backends.make_ops(backends.narrowed(gpu) if narrow else gpu, 1, case.rounding))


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

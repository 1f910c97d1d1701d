"""Runs cases on a real GPU, in a process that is replaced after each failure: an illegal access spoils all
that follows it in the same one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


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

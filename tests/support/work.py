"""Counts work, where a clock would depend on the machine and its load."""

import cProfile
from contextlib import contextmanager


@contextmanager
def counting_calls():
    """Yields a function that gives, after the block, how many calls it made, to Python or to C."""
    with cProfile.Profile() as profile:
        yield lambda: sum(entry.callcount for entry in profile.getstats())

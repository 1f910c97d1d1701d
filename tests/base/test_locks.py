"""Locks and temporary files, between processes that run side by side or are killed."""

import subprocess
import sys
import threading

import pytest
from support.jobs import until

from ggufsmith import OutputError
from ggufsmith.base.locks import acquire, locked
from ggufsmith.base.outputs import check_room, claimed
from ggufsmith.base.records import read_record, write_record
from ggufsmith.base.system import host

PRELUDE = """
import sys
from pathlib import Path
from ggufsmith.base.outputs import atomic_output, claimed
from ggufsmith.base.records import write_record
from ggufsmith.cache.store import cache_entry, prune
path = Path(sys.argv[1])
"""


def start(code, path):
    command = [sys.executable, "-c", PRELUDE + code, path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_shared_locks_exclude_only_an_exclusive_one(out):
    with locked(out, "it", shared=True), locked(out, "it", shared=True), pytest.raises(BlockingIOError):
        acquire(out, wait=False)
    with locked(out, "it"), pytest.raises(BlockingIOError):
        acquire(out, shared=True, wait=False)


def test_a_waiter_holds_the_lock_alone_though_its_holder_removes_the_file(out):
    first = acquire(out)
    second = []
    waiter = threading.Thread(target=lambda: second.append(acquire(out)))
    waiter.start()
    waiter.join(0.2)
    assert not second
    host.unlock(first, removing=True)
    waiter.join()
    with pytest.raises(BlockingIOError):
        acquire(out, wait=False)
    host.unlock(*second, removing=True)
    assert not out.exists()


def test_a_killed_run_frees_its_output_and_the_next_removes_its_temporary_file(out):
    with start("with claimed(path), atomic_output(path, 9): print(flush=True); input()", out) as run:
        run.stdout.readline()
        with pytest.raises(OutputError, match="another run is making"), claimed(out):
            pass
        assert len([*out.parent.glob("*.partial")]) == 1
        run.kill()
    until(lambda: check_room(out, 0) or not any(out.parent.glob("*.partial")), 10)
    with claimed(out):
        pass
    assert not list(out.parent.iterdir())


def test_runs_that_write_one_record_and_prune_one_cache_all_succeed(out):
    code = """
for number in range(40):
    write_record(path, number=number)
    with cache_entry("costs", "a" * 32, "model") as folder:
        assert folder.is_dir()
        write_record(folder / "costs.json", number=number)
    prune(0)
"""
    write_record(out, number=0)
    with start(code, out) as first, start(code, out) as second:
        while None in (first.poll(), second.poll()):
            assert "number" in until(lambda: read_record(out), 5)
    assert (first.returncode, second.returncode) == (0, 0)
    assert list(out.parent.iterdir()) == [out]

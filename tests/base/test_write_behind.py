import threading

import pytest

from ggufsmith.base.write_behind import WriteBehind


def test_writes_wait_in_order_while_the_caller_goes_on():
    written = []
    released = threading.Event()
    disk = WriteBehind(room=10)
    disk.submit(released.wait, 5)
    disk.submit(lambda: written.append("first"), 5)
    assert not written
    released.set()
    disk.submit(lambda: written.append("larger than the room"), 11)
    assert written == ["first", "larger than the room"]


def test_nothing_is_written_after_a_failure():
    written = []
    released = threading.Event()

    def fail():
        released.wait()
        raise OSError("the disk is full")

    disk = WriteBehind(room=10)
    disk.submit(fail)
    disk.submit(lambda: written.append("a commit"))
    released.set()
    with pytest.raises(OSError, match="full"):
        disk.flush()
    disk.close()
    assert not written

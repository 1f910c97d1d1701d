import mmap
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import sys
from pathlib import Path
from ggufsmith.base.system.allocator import keeping_freed_memory

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * {page} // 10**8

with keeping_freed_memory(*map(int, sys.argv[1:])):
    block = b"x" * 200_000_000
    del block
    print(resident())
print(resident())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("budget", "needed", "kept"), [(16, 2, "2"), (16, 5, "0"), (1, 0, "0")])
def test_freed_memory_is_kept_only_while_there_is_some_to_spare(budget, needed, kept):
    command = sys.executable, "-c", PROGRAM.format(page=mmap.PAGESIZE), f"{budget << 30}", f"{needed << 30}"
    assert subprocess.check_output(command, text=True).split() == [kept, "0"]

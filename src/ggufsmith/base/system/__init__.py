"""All that differs between operating systems. `host` is posix.py or windows.py, which have the same names."""

import sys

if sys.platform == "win32":
    from ggufsmith.base.system import windows as host
else:
    from ggufsmith.base.system import posix as host

__all__ = ["host"]

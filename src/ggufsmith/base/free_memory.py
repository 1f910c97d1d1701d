"""How much memory is free for a model to run in."""

import shutil
import subprocess

from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import parse_size

AUTO = "auto"
_STEP = 256  # MiB, so that a small change does not give another file


def _cards() -> int | None:
    """The free MiB of the NVIDIA card that has most. A CPU build of torch would not see it."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    printed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return max((int(line) for line in printed.splitlines() if line.strip().isdigit()), default=None)


def memory_size(size: int | str, flag: str, *, of_card: bool | None) -> int:
    """For "auto", what is free on the card or the host. Without `of_card`, on the card if there is one."""
    if str(size).strip().lower() != AUTO:
        return parse_size(size)
    import psutil

    if (on_card := None if of_card is False else _cards()) is None and of_card:
        raise OptionError(
            f"{flag} auto finds no NVIDIA card, and --ram needs a card", "Give its memory as a size."
        )
    free = psutil.virtual_memory().available >> 20 if on_card is None else on_card
    free -= free % _STEP
    log.info(f"the {'host' if on_card is None else 'card'} has {free}MiB free, so this is {flag} {free}MiB")
    return free << 20

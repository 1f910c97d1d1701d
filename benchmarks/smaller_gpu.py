"""Runs a command while this process holds all but some of each CUDA GPU's memory."""

import argparse
import subprocess
import sys

import torch

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.base.sizes import format_size, parse_size


def hold_all_but(size, index):
    """A tensor that leaves `size` bytes of that GPU free, or all that was free if that is less."""
    free = torch.cuda.mem_get_info(index)[0]  # which has made this process's context by now
    held = torch.empty(max(0, free - size), dtype=torch.uint8, device=f"cuda:{index}")
    print(f"cuda:{index} has {format_size(torch.cuda.mem_get_info(index)[0])} free", flush=True)
    return held


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("free", help="what to leave, such as 24GB")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    if not options.command:
        parser.error("there is no command to run")
    try:
        size = parse_size(options.free)
    except GgufsmithError as error:
        parser.error(f"{error}. {error.hint}")

    held = [hold_all_but(size, index) for index in range(torch.cuda.device_count())]
    if not held:
        print("there is no CUDA GPU, so no memory is held", flush=True)
    return subprocess.call(options.command)


if __name__ == "__main__":
    sys.exit(main())

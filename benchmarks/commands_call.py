"""Times Python calls for commands.py, in a process that has imported what they need.

python commands_call.py REQUEST_AS_JSON

The request has a `warm_up` and a `timed` list of calls, each a module, a function and its keywords. Both
lists write to an empty `output` folder. It prints the wall seconds and the CPU seconds of the timed calls.
"""

import contextlib
import importlib
import json
import os
import runpy
import shutil
import sys
import time
from pathlib import Path


def run_script(path, arguments):
    """Runs a Python program in this process, where its imports are then done only once."""
    sys.argv = [path, *arguments]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(path, run_name="__main__")


def empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def seconds_of(calls, output):
    functions = [getattr(importlib.import_module(module), name) for module, name, _ in calls]
    empty(output)
    os.sync()
    start = time.perf_counter()
    cpu_start = time.process_time()
    for function, (_, _, keywords) in zip(functions, calls, strict=True):
        function(**keywords)
    return time.perf_counter() - start, time.process_time() - cpu_start


def main(warm_up, timed, output):
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        seconds_of(warm_up, Path(output))
        seconds = seconds_of(timed, Path(output))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

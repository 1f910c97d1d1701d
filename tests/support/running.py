"""Our own runtime and command line, as tests call them."""

import subprocess
import sys

import torch

from ggufsmith.base.memory import MemoryBudget
from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.layers.loader import NO_HOOKS
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import Sweep, even_batches


def sweep(model, tokens, hooks=NO_HOOKS):
    return Sweep(model, even_batches(tokens, model.batch_tokens)).finish("test", hooks)


COMMAND = [sys.executable, "-m", "ggufsmith"]


def our_logits(path, tokens, ops=None, cache=F32, memory=1 << 30, *, as_original=False):
    tokens = torch.as_tensor(tokens)
    source = open_model(path)
    model = Model(
        source.as_original() if as_original else source,
        ops or CpuOps(2, round_activations=False, memory=MemoryBudget(memory)),
        cache,
    )
    states = sweep(model, tokens)
    head = model.head() if model.head_name else lambda x: x
    head = model.after_pooling if model.stream.projection else head
    return torch.cat([head(states[index]) for index in range(len(states))]).view(*tokens.shape, -1)


def distance(found, expected):
    """The root mean square of the difference, for the token where it is largest."""
    return float((torch.as_tensor(found) - torch.as_tensor(expected)).square().mean(-1).sqrt().max())


def run(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def peak_memory(*command):
    """A command's peak memory in bytes, on Linux.

    A small process starts the command, since a child begins with its parent's peak.
    """
    starter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(subprocess.check_output([sys.executable, "-c", starter, *map(str, command)]))

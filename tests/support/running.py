"""Our own runtime and command line, as tests call them."""

import subprocess
import sys

import torch

from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.native import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import sweep

COMMAND = [sys.executable, "-m", "ggufsmith"]


def our_logits(path, tokens, ops=None, cache=F32, memory=1 << 30):
    tokens = torch.as_tensor(tokens)
    model = Model(open_model(path), ops or CpuOps(2, round_activations=False), cache)
    states, head = sweep(model, tokens, memory, "test"), model.head() if model.head_name else lambda x: x
    return torch.cat([head(states[index]) for index in range(len(states))]).view(*tokens.shape, -1)


def run(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )

"""What does not fit a GPU passes through it in parts, with the same results."""

import pytest
import torch
from emulator.drivers import emulate_xpu

from ggufsmith.base.memory import MemoryBudget
from ggufsmith.kernels.devices import XpuDevice
from ggufsmith.kernels.ops import Ops
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime import sweep
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.scratch import Scratch

ROOMY = 1 << 32


@pytest.fixture
def states(gguf_of, monkeypatch):
    """A text's last states on a stand-in GPU, and how many passes they took."""
    emulate_xpu(monkeypatch)
    tokens = torch.randint(100, (128, 64), generator=torch.Generator().manual_seed(0))

    def run(name, host, gpu):
        model = Model(open_model(gguf_of(name)), Ops(XpuDevice(), memory=MemoryBudget(host, gpu, gpu)))
        batches = sweep.even_batches(tokens, 256)
        found = torch.cat([x.cpu() for x in sweep.last_states(model, batches, "test")])
        return found, len(sweep._in_groups(model, batches))

    return run


def test_a_long_text_takes_several_passes(states, gguf_of):
    layer = Model(open_model(gguf_of("llama")), Ops()).reader.largest_layer_bytes
    whole, one = states("llama", ROOMY, ROOMY)
    in_groups, several = states("llama", ROOMY, 8 * layer)
    assert one == 1 < several
    assert torch.equal(whole, in_groups)


@pytest.mark.parametrize(("host", "spills"), [(ROOMY, False), (1, True)])
def test_pages_of_experts_wait_on_the_host_as_far_as_it_has_room(states, monkeypatch, host, spills):
    whole, _ = states("mixtral", ROOMY, ROOMY)
    spilled = []
    spill = Scratch.spill
    monkeypatch.setattr(Scratch, "spill", lambda *given: spilled.append(given[1].dtype) or spill(*given))
    paged, _ = states("mixtral", host, 8)
    assert (torch.uint8 in spilled) == spills
    assert torch.allclose(whole, paged, atol=1e-4)

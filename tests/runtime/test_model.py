import pytest
import torch
from support.running import our_logits

TOKENS = torch.randint(1000, (2, 150), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_states_spilled_to_disk_give_the_same_bits(gguf_of, name):
    tokens = TOKENS.repeat(8, 1)
    assert torch.equal(our_logits(gguf_of(name), tokens, memory=0), our_logits(gguf_of(name), tokens))

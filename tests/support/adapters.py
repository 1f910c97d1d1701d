"""Adapters with random weights, saved by PEFT."""

import warnings

import peft
import torch

from support.checkpoints import load

TOKENS = torch.randint(800, (1, 48), generator=torch.Generator().manual_seed(0))
STACKED = ["experts.gate_up_proj", "experts.down_proj"]


def train(base, folder, model=None, **options):
    """Saves an adapter, and returns the model that wears it."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model or load(base), config).eval()
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor += 0.05 * torch.randn_like(tensor)
        model.save_pretrained(folder)
    return model


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False)[0]


def wearing(llama, adapter):
    """llama.cpp, run with --lora."""

    class Wearing(type(llama)):
        def run(self, program, *arguments):
            return super().run(program, *arguments, "--lora", adapter)

    return Wearing(llama.folder)

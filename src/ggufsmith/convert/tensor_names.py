"""The names of a checkpoint's tensors, whatever a trainer put before them."""

import re
from collections.abc import Mapping
from typing import TypeVar

from ggufsmith.arch.projectors.registry import TOWERS
from ggufsmith.convert.stored import CheckpointTensor

T = TypeVar("T")

_ROOT = re.compile(
    r"((model|language_model|text_model|llm|transformer|gpt_neox|backbone|bert|nomic_bert|roberta)\.)*"
)
# Around the whole model: DistributedDataParallel, PEFT after a merge, and sentence-transformers.
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|0\.auto_model\.)+")
# Around any module: torch.compile, FSDP, and activation checkpointing.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OF_TEXT = re.compile(r"(model\.)*(language_model|text_model|lm_head|score|mtp)\.")
_TOWER_MODULES = {module for tower in TOWERS for module in tower.modules}
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}


def unwrapped(stored: Mapping[str, T]) -> dict[str, T]:
    """The tensors under the names that they have in the model itself, without those of a trainer's wrappers.
    A tensor whose plain name is taken keeps its own, and is later refused as unused."""
    tensors: dict[str, T] = {}
    for name, tensor in stored.items():
        plain = _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))
        is_taken = plain in stored or plain in tensors
        tensors[name if is_taken else plain] = tensor
    return tensors


def short_name(name: str) -> str:
    """A name as a family's rules spell it: without the model's own prefix."""
    name = name.replace("language_model.model.blocks.", "layers.")  # as transformers saves Kimi K2.5
    name = _ROOT.sub("", name, count=1).replace("vision_tower.vision_model.", "vision_tower.")
    module, dot, suffix = name.rpartition(".")
    return module + dot + _OLD_SUFFIXES.get(suffix, suffix)


def top_module(name: str) -> str:
    """The module that a tensor belongs to, just below the model's own prefix."""
    return short_name(name).partition(".")[0]


def text_weights(stored: Mapping[str, CheckpointTensor]) -> dict[str, CheckpointTensor]:
    """The tensors of the text model, among those of a checkpoint or an adapter. A known tower is told by its
    module under any prefix, and any other by lying outside the text model's prefix."""
    rest = {name: tensor for name, tensor in stored.items() if top_module(name) not in _TOWER_MODULES}
    if any("language_model." in name or "text_model." in name for name in rest):
        return {name: tensor for name, tensor in rest.items() if _OF_TEXT.match(name)}
    return rest

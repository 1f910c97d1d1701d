"""Saves a transformers or PEFT model that a program holds in memory, and leaves that model unchanged."""

import copy
import re
from itertools import chain
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import OptionError, UnsupportedError, writing
from ggufsmith.base.progress import log

_MERGE_IT = "Give `model.merge_and_unload()` instead."
_PEFT_PREFIX = "base_model.model."


def _name_of(model: Any) -> str:
    """The last part of the id or the folder that the model was loaded from."""
    loaded_from = str(getattr(model, "name_or_path", ""))
    words = [word for word in re.split(r"[/\\]", loaded_from) if word.strip(".")]
    return words[-1] if words else "model"


def _has_adapter_layers(model: Any) -> bool:
    if not getattr(model, "peft_config", None):
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer

    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise UnsupportedError("the PEFT model has a learned prompt, which a GGUF cannot hold", "Use LoRA.")
    return any(isinstance(module, BaseTunerLayer) for module in model.modules())


def _active_adapter(model: Any) -> str:
    """The one adapter that the model applies. In any other state, its saved parts would not add up to it."""
    import peft

    status = peft.get_model_status(model)
    if status.enabled is not True:
        raise OptionError("the PEFT model's adapter is disabled", "Enable it, or give `model.unload()`.")
    if status.merged_adapters:
        raise OptionError("the PEFT model's adapter is merged, but still attached", _MERGE_IT)
    if not isinstance(status.active_adapters, list) or len(status.active_adapters) != 1:
        raise OptionError("the PEFT model has more than one active adapter", _MERGE_IT)
    return status.active_adapters[0]


def _without_adapter(model: Any) -> Any:
    """A copy of the model without PEFT's layers. It shares the model's tensors, so it takes no memory."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    def unwrap_children(parent: Any) -> None:
        for name, child in [*parent.named_children()]:
            if isinstance(child, AuxiliaryTrainingWrapper):
                child = child.original_module
            if isinstance(child, BaseTunerLayer):
                child = child.get_base_layer()
            setattr(parent, name, child)
            unwrap_children(child)

    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    base = copy.deepcopy(model, shared)
    unwrap_children(base)
    base._hf_peft_config_loaded = False  # or transformers would save the adapter in place of the weights
    return base


def _save_adapter(model: Any, name: str, base_folder: Path, folder: Path) -> None:
    import peft
    from safetensors.torch import save_file

    config = copy.deepcopy(model.peft_config[name])
    config.base_model_name_or_path = str(base_folder)
    config.revision = None
    config.init_lora_weights = True  # what PiSSA or LoftQ did to the base is in its saved weights
    config.save_pretrained(str(folder))
    weights = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    tensors = {
        _PEFT_PREFIX + key.removeprefix(_PEFT_PREFIX): tensor.detach().to("cpu", copy=True).contiguous()
        for key, tensor in weights.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")


def save_model(model: Any, tokenizer: Any, parent: Path) -> Path:
    """Saves the model in a folder of its own name under `parent`, and returns that folder.

    A PEFT model is saved as its base and its adapter, so that the two are merged in float32.
    """
    if not hasattr(tokenizer, "save_pretrained"):
        raise OptionError(
            "a model in memory needs its tokenizer",
            "Give `tokenizer=`, with transformers' tokenizer or, for a vision model, its processor.",
        )
    name = _name_of(model)
    folder = parent / name
    log.info(f"saving a temporary copy of {name} in {parent}")
    transformer = model.get_base_model() if hasattr(model, "get_base_model") else model
    with writing(folder):
        if not _has_adapter_layers(model):  # as in a PEFT model after `merge_and_unload`
            transformer.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            return folder
        adapter = _active_adapter(model)
        base_folder = parent / f"{name}-base" / name
        _without_adapter(transformer).save_pretrained(base_folder)
        tokenizer.save_pretrained(base_folder)
        _save_adapter(model, adapter, base_folder, folder)
    return folder

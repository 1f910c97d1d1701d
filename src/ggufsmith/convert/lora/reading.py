"""Finds an adapter's files, and the reader for them."""

from pathlib import Path

from ggufsmith.arch.config import Config
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, read_json
from ggufsmith.base.records import key_of
from ggufsmith.convert.hub import HubModel, fetch, label_of
from ggufsmith.convert.lora.adapter import CONFIG, Adapter
from ggufsmith.convert.lora.mlx import read_mlx
from ggufsmith.convert.lora.peft import read_peft
from ggufsmith.convert.weight_files import read_weight_file


def read_adapter(model: Path | HubModel) -> Adapter | None:
    """The adapter in a folder or repository, or None if the model is not an adapter."""
    path = fetch(model) / CONFIG
    label = label_of(model)
    if not path.exists():
        return None
    config = Config(f"{label}/{CONFIG}", read_json(path))
    is_mlx = not config.has("peft_type") and (config.has("lora_parameters") or config.has("fine_tune_type"))
    names = ["adapters.safetensors"] if is_mlx else ["adapter_model.safetensors", "adapter_model.bin"]
    candidates = (fetch(model, [name]) / name for name in names)
    weights = next((path for path in candidates if path.exists()), None)
    if weights is None:
        raise InputError(
            f"{label} has {CONFIG}, but no {' or '.join(names)}",
            f"{DOWNLOAD_AGAIN} If the folder holds a merged model, remove {CONFIG}.",
        )
    file = read_weight_file(weights)
    adapter = (read_mlx if is_mlx else read_peft)(label, config, file.tensors)
    adapter.contents = lambda: {"adapter config": key_of(config.values), "adapter": key_of(file.contents())}
    if not (adapter.updates or adapter.rows or adapter.towers):
        raise InputError(
            f"{weights} holds no LoRA tensors", "Save the adapter again, with its shards gathered."
        )
    return adapter

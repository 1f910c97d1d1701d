"""Reads an adapter that mlx-lm saved."""

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.convert.lora.adapter import Adapter, Factors, Update, part
from ggufsmith.convert.stored import Array, CheckpointTensor
from ggufsmith.convert.tensor_names import short_name, text_weights

_EMBEDDINGS = "embed_tokens", "embed_in", "wte", "wpe", "embeddings", "embed_tokens_per_layer"


def _linear(
    name: str,
    a: CheckpointTensor,
    b: CheckpointTensor,
    scale: np.float32,
    magnitudes: CheckpointTensor | None,
) -> Update:
    def factors() -> Factors:
        left = a.array()
        right = b.array() * scale
        return (left, right) if name.removesuffix(".weight").endswith(_EMBEDDINGS) else (right.T, left.T)

    return Update(name, factors, magnitudes)


def _expert(name: str, a: CheckpointTensor, b: CheckpointTensor, scale: np.float32, index: int) -> Update:
    def own(x: CheckpointTensor) -> Array:
        return x.rows(index * x.shape[1], (index + 1) * x.shape[1])

    return Update(name, lambda: (own(b) * scale, own(a)))


def read_mlx(label: str, config: Config, stored: dict[str, CheckpointTensor]) -> Adapter:
    is_dora = config.one_of("fine_tune_type", "lora", "dora") == "dora" or config.flag("use_dora")
    scale = np.float32(Config(config.label, config.section("lora_parameters")).real("scale"))
    adapter = Adapter(label, str(config.values.get("model") or "") or None, tied=True)
    tensors = text_weights(stored)
    if others := sorted(stored.keys() - tensors.keys()):
        raise UnsupportedError(
            f"{label} changes more than the text model: {listing(others)}", "Fuse it with MLX first."
        )
    for module in [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]:
        stacked = ".switch_mlp." in module and not is_dora
        a, b = (part(label, tensors, f"{module}.lora_{side}", 2 + stacked) for side in "ab")
        if a.shape[1] != b.shape[-stacked] or (stacked and a.shape[0] != b.shape[0]):
            raise InputError(f"lora_a and lora_b of {module} differ in rank", "Save the adapter again.")
        name = f"{module}.weight"
        if stacked:
            names = (name.replace("switch_mlp", f"experts.{index}") for index in range(a.shape[0]))
            updates = [_expert(name, a, b, scale, index) for index, name in enumerate(names)]
        else:
            updates = [
                _linear(name, a, b, scale, part(label, tensors, f"{module}.m", 1) if is_dora else None)
            ]
        adapter.updates |= {short_name(update.name): update for update in updates}
    if tensors:
        raise adapter.unmet(tensors)
    return adapter

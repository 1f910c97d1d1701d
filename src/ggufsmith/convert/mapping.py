"""A checkpoint's tensors, renamed and rearranged as its family says."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.rope import rope_divisors
from ggufsmith.arch.settings import Settings
from ggufsmith.arch.transforms import Request, join_rows
from ggufsmith.base.errors import InputError, listing
from ggufsmith.base.inputs import Bytes
from ggufsmith.convert.weight_files import Stored
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.roles import Role, is_quantizable, model_order
from ggufsmith.formats.source import Tensor, constant_tensor
from ggufsmith.kernels.codec import decode, transcode

_BUFFERS = (".rotary_emb.inv_freq",)
_MISMATCH = "The config and the weights disagree. Check that both are of one model, and complete."


def map_tensors(
    family: Family, config: Config, settings: Settings, stored: Mapping[str, Stored]
) -> dict[str, Tensor]:
    unused = {name for name in stored if not name.endswith(_BUFFERS)}
    folder = config.label.removesuffix("/config.json")

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in stored:
            raise InputError(f"{folder} lacks the tensor {name}, which its config calls for", _MISMATCH)
        tensor = stored[name].tensor(name)
        if tensor.shape != shape:
            raise InputError(
                f"{name} has the shape {list(tensor.shape)}, but {config.label} implies {list(shape)}",
                _MISMATCH,
            )
        unused.discard(name)
        return tensor

    tied = config.flag("tie_word_embeddings")
    tensors = {}
    for role, layer, slot in family.slots(settings):
        if rule := family.tensors.get(role):
            request = Request(layer, "weight", slot.shape, settings, stored.__contains__, take)
            if role == Role.OUTPUT and tied and not request.has(rule.first_name(request)):
                continue
            tensors[role.tensor(layer)] = rule.build(request)
            bias = replace(request, suffix="bias", shape=slot.shape[:1])
            if slot.bias and config.flag(slot.bias) and request.has(rule.first_name(bias)):
                tensors[role.tensor(layer, "bias")] = rule.build(bias)
    if unused:
        raise InputError(
            f"{folder} has tensors that its config does not use: {listing(sorted(unused))}", _MISMATCH
        )

    # As in transformers, a head that is stored beside a tied embedding counts if it differs.
    head = tensors.get(Role.OUTPUT.tensor())
    if tied and head and _equal(head, tensors[Role.EMBEDDING.tensor()]):
        del tensors[Role.OUTPUT.tensor()]
    if (divisors := rope_divisors(config, settings.rope_base, settings.head_size)) is not None:
        tensors[Role.ROPE_DIVISORS.tensor()] = constant_tensor(divisors)
    return {
        name: tensors[name] if is_quantizable(name, tensors[name].shape) else _as_f32(tensors[name])
        for name in sorted(tensors, key=model_order)
    }


def _equal(a: Tensor, b: Tensor) -> bool:
    return all(
        np.array_equal(decode(a.read(*tile), a.type), decode(b.read(*tile), b.type)) for tile in a.tiles()
    )


def _as_f32(tensor: Tensor) -> Tensor:
    return Tensor(
        tensor.shape, F32, lambda start, stop: transcode(tensor.read(start, stop), tensor.type, F32)[0]
    )


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """New rows are the mean of the others, so that a new token is neither likely nor strange."""

    def read(start: int, stop: int) -> Bytes:
        total = sum(decode(tensor.read(*tile), tensor.type).sum(0, np.float64) for tile in tensor.tiles())
        mean = constant_tensor(np.asarray(total / tensor.rows, np.float32)).read_all()
        return transcode(mean, F32, tensor.type)[0].repeat(stop - start, 0)

    padding = Tensor((rows - tensor.rows, tensor.columns), tensor.type, read)
    return join_rows([tensor, padding], (rows, tensor.columns))

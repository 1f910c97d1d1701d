"""A checkpoint's tensors, renamed and rearranged as its family says."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.parts.base import Slot
from ggufsmith.arch.transforms import Request, Rule, Shape, Source
from ggufsmith.arch.views import join_rows, reshape
from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.base.progress import log
from ggufsmith.convert.stored import MISMATCH, CheckpointTensor, Codes
from ggufsmith.convert.tensor_names import short_name
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.metadata import Kind, Metadata, Value
from ggufsmith.formats.roles import Role, is_quantizable, model_order
from ggufsmith.formats.source import LazyTensor, constant_tensor
from ggufsmith.kernels.codec import decode, transcode

_BUFFERS = re.compile(r".*rotary_emb\.(\w+_)?inv_freq$")
_MTP_ONLY = "eh_proj.weight", "enorm.weight", "hnorm.weight"  # which no ordinary layer has

_Opening = Callable[[CheckpointTensor, str, Shape, str], LazyTensor]


def end_names(family: Family, config: Config, names: Container[str]) -> tuple[str, str]:
    """The names of the embedding and the head, among the short `names` or else as the family prefers them."""
    request = replace(Mapper(family, config, {}).request(Slot(Role.OUTPUT, ()), 0), has=names.__contains__)
    head = family.tensors.get(Role.OUTPUT, Source("lm_head"))
    return family.tensors[Role.EMBEDDING].first_name(request), head.first_name(request)


class Mapper:
    """Takes each tensor that a family calls for, and refuses a checkpoint that has more."""

    def __init__(self, family: Family, config: Config, stored: Mapping[str, CheckpointTensor]) -> None:
        self._family = family
        self._config = config
        self._stored = stored
        self._folder = config.label.removesuffix("/config.json")
        self._names = {family.renamed(short_name(name)): name for name in stored}
        dropped = re.compile(family.dropped or "(?!)")
        self._unused = {
            name for name in stored if not _BUFFERS.match(name) and not dropped.match(short_name(name))
        }
        if not family.mtp_layer and (unloaded := self._unloaded_mtp()):
            log.info("the MTP layers are left out")
            self._unused -= unloaded

    def _unloaded_mtp(self) -> set[str]:
        """The tensors of MTP layers. Those layers have a prefix of their own, or follow the last layer and
        are told by the tensors that only they have."""
        prefixes = ["mtp."]
        for layer in count(self._config.layers):
            prefix = self._family.layer.format(layer=layer)
            if not any(prefix + name in self._names for name in _MTP_ONLY):
                break
            prefixes.append(prefix)
        return {name for short, name in self._names.items() if short.startswith(tuple(prefixes))}

    def _prefix(self, layer: int) -> str:
        extra = layer - self._config.layers
        pattern = self._family.layer if extra < 0 else self._family.mtp_layer or ""
        return pattern.format(layer=layer, extra=extra)

    def mtp_layers(self) -> int:
        """Counted in the weights. Configs declare some that were never published."""
        if not self._family.mtp_layer:
            return 0
        prefixes = ((extra, self._prefix(self._config.layers + extra)) for extra in count())
        return next(extra for extra, prefix in prefixes if not any(n.startswith(prefix) for n in self._names))

    def _use(self, short: str) -> str:
        """The checkpoint's name for a tensor."""
        name = self._names.get(short)
        if name is None:
            alike = (
                name for known, name in self._names.items() if known[:4] == short[:4] and name.endswith(known)
            )
            root = next((name.removesuffix(short_name(name)) for name in alike), "")
            raise InputError(
                f"{self._folder} lacks the tensor {root}{short}, which its config calls for", MISMATCH
            )
        self._unused.discard(name)
        return name

    def codes(self, short: str) -> Codes | None:
        return self._stored[self._names[short]].codes

    def constants(self) -> Metadata:
        metadata = Metadata()
        for key, short in self._family.constants(self._config).items():
            name = self._use(short)
            stored = self._stored[name]
            if stored.dtype != "I64" or len(stored.shape) != 1 or (values := stored.array()).min() < 0:
                raise InputError(f"{name} is not a list of positive 64-bit integers", MISMATCH)
            metadata[f"{self._family.name}.{key}"] = Value(Kind.UINT64, values.tolist())
        return metadata

    def _take(self, short: str, shape: Shape, opened: _Opening = CheckpointTensor.shaped) -> LazyTensor:
        name = self._use(short)
        return opened(self._stored[name], name, shape, self._config.label)

    def request(self, slot: Slot, layer: int) -> Request:
        prefix = self._prefix(layer) if slot.role.in_layer else ""
        take = (
            partial(self._take, opened=CheckpointTensor.integers) if slot.holds == "integers" else self._take
        )
        return Request(
            prefix, "weight", slot.shape, self._config, self._names.__contains__, take, decode, layer
        )

    def requests(self, blueprint: Blueprint) -> Iterator[tuple[str, Rule, Request]]:
        """The GGUF name, the rule and the request of each weight that has a rule."""
        for name, (slot, layer) in blueprint.slots.items():
            if rule := self._family.tensors.get(slot.role):
                yield name, rule, self.request(slot, layer)

    def blueprint(self, metadata: Metadata) -> Blueprint:
        config = self._config
        return self._family.blueprint(
            metadata, config.count("vocab_size"), lambda name, flag, rows: config.flag(flag), {}
        )

    def tensors(self, blueprint: Blueprint) -> dict[str, LazyTensor]:
        tensors: dict[str, LazyTensor] = {}
        for name, rule, request in self.requests(blueprint):
            slot, layer = blueprint.slots[name]
            tied = self._config.flag("tie_word_embeddings")
            optional = tied if slot.role == Role.OUTPUT else slot.need != "always"
            if not optional or request.has(rule.first_name(request)):
                built = rule.build(request)
                tensors |= {} if slot.need == "leftover" else {name: built}
            bias = replace(request, suffix="bias", shape=slot.bias_shape)
            if slot.bias is True or (
                slot.bias and self._config.flag(slot.bias) and bias.has(rule.first_name(bias))
            ):
                tensors[slot.role.tensor(layer, "bias")] = rule.build(bias)
        if Role.EMBEDDING.tensor() in tensors:  # a drafter may use its target's
            self._settle_head(blueprint, tensors)
        self._unused -= {
            n for n in self._unused if self._stored[n].spare and not self._stored[n].array().any()
        }
        if self._unused:
            raise InputError(
                f"{self._folder} has tensors that its config does not use: {listing(sorted(self._unused))}",
                "If they belong to the model, it has a part that is not "
                "converted. If not, restore its config.",
            )
        if rope := blueprint.rope:
            tensors |= {role.tensor(): constant_tensor(x) for role, x in rope.divisors(self._config).items()}
        holds = {name: slot.holds for name, (slot, _) in blueprint.slots.items()}
        return {n: _stored_form(n, tensors[n], holds.get(n)) for n in sorted(tensors, key=model_order)}

    def _settle_head(self, blueprint: Blueprint, tensors: dict[str, LazyTensor]) -> None:
        """Decides whether the file has its own head.

        As in transformers, a head that is stored beside a tied embedding counts if it differs.
        """
        name = Role.OUTPUT.tensor()
        embedding = tensors[Role.EMBEDDING.tensor()]
        demand = blueprint.stream.head
        if demand == "own":
            tensors.setdefault(name, embedding)
        elif demand == "tied" and "lm_head.weight" in self._names:
            if not _equal(self._take("lm_head.weight", embedding.shape), embedding):
                raise UnsupportedError(
                    f"the head of {self._folder} differs from its embedding",
                    f"llama.cpp ties the two in {self._family.name}, so train them tied.",
                )
        elif (
            name in tensors and self._config.flag("tie_word_embeddings") and _equal(tensors[name], embedding)
        ):
            del tensors[name]


def _equal(a: LazyTensor, b: LazyTensor) -> bool:
    return all(
        np.array_equal(decode(a.read(*tile), a.type), decode(b.read(*tile), b.type)) for tile in a.tiles()
    )


def _stored_form(name: str, tensor: LazyTensor, holds: str | None) -> LazyTensor:
    """A tensor in the type that llama.cpp needs: float32 for what it never quantizes, but for one large
    matrix.
    """
    is_matrix = is_quantizable(name, tensor.shape) or name == Role.LAYER_PROJECTION.tensor()
    if holds == "integers" or (is_matrix and holds != "floats"):
        return tensor
    return LazyTensor(
        tensor.shape, F32, lambda start, stop: transcode(tensor.read(start, stop), tensor.type, F32)[0]
    )


def pad_rows(tensor: LazyTensor, rows: int) -> LazyTensor:
    """New rows are the mean of the others, so that a new token is neither likely nor strange."""
    if len(tensor.shape) == 1:
        return reshape(pad_rows(reshape(tensor, (tensor.columns, 1)), rows), (rows,))

    def read(start: int, stop: int) -> Bytes:
        total = sum(decode(tensor.read(*tile), tensor.type).sum(0, np.float64) for tile in tensor.tiles())
        mean = constant_tensor(np.asarray(total / tensor.rows, np.float32)).read_all()
        return transcode(mean, F32, tensor.type)[0].repeat(stop - start, 0)

    padding = LazyTensor((rows - tensor.rows, tensor.columns), tensor.type, read)
    return join_rows([tensor, padding], (rows, tensor.columns))

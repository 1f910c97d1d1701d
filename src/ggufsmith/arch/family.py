"""A model family: one description that the converter and the runtime share."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.hadamard import hadamard_rotations
from ggufsmith.arch.parts.base import Part
from ggufsmith.arch.parts.mtp import as_mtp_layer
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.wiring import Sum, Wiring, sequential
from ggufsmith.arch.settings import Settings
from ggufsmith.arch.transforms import Rule
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.metadata import Metadata, Value
from ggufsmith.formats.mtp import mtp_tensors
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import WeightSource

OCTOBER_2026 = "1 October 2026 (0c1e570)"
NOVEMBER_2026 = "23 November 2026 (f5e6915)"
_MERGED = "defaults", "spellings", "fixed", "tensors"


@dataclass(frozen=True)
class Family:
    """A model family's parts, config keys and tensor names.

    docs/internals/adding-a-family.md explains each field.
    """

    name: str  # the GGUF architecture
    model_type: str
    hf_class: str
    mixer: Part
    ffn: Part
    tensors: Mapping[Role, Rule]
    stream: Stream = field(default_factory=Stream)
    wiring: Wiring = field(default_factory=sequential)

    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers takes for absent keys
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own names for Llama's keys
    fixed: Mapping[str, Any] = field(default_factory=dict)  # any other value is refused
    derive: Callable[[Config], Mapping[str, Any]] = lambda config: {}  # values that follow from others
    more_keys: Callable[[Config], Keys] = lambda config: {}  # that llama.cpp needs, and no part reads
    constants: Callable[[Config], Mapping[str, str]] = lambda config: {}  # keys that tensors of integers give
    token_keys: Callable[[Config, Path], Mapping[str, Value]] | None = None  # from a tokenizer's folder
    suits: Callable[[Config], bool] = lambda config: True  # where families share a model_type

    layer: str = "layers.{layer}."
    mtp_layer: str | None = None  # the prefix of an MTP layer, where llama.cpp loads one
    mtp_since: str = ""  # the oldest that is known to, where build 9222 does not
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns, in turn, to what the rules call them
    dropped: str | None = None  # a pattern of tensors that are of no use to llama.cpp
    spare_tokens: tuple[str, ...] = ()  # that it is published with, though they have no embedding
    fixed_vocabulary: bool = False  # rows for more tokens cannot be added
    carried: BlockType | None = None  # it is published with experts of this type, which are kept
    has_experts: bool | None = None  # where that tells families of one architecture apart
    in_transformers: bool = True
    in_llama_cpp: bool = True
    since: str = ""  # the oldest llama.cpp that is known to load it, where build 9222 does not

    def variant(self, name: str, model_type: str, hf_class: str, **changes: Any) -> "Family":
        """A family that differs as stated. The given mappings are added to this family's."""
        changes |= {key: {**getattr(self, key), **changes.get(key, {})} for key in _MERGED}
        return replace(self, name=name, model_type=model_type, hf_class=hf_class, **changes)

    def read_config(self, raw: Config) -> Config:
        """A config with the family's defaults, Llama's names for its keys, and the derived values."""
        spelled = {key: raw.values[own] for key, own in self.spellings.items() if raw.has(own)}
        own = {key: own for key, own in self.spellings.items() if key in spelled or not raw.has(key)}
        config = Config(raw.label, {**self.defaults, **raw.values, **spelled}, own)
        for key, value in self.fixed.items():
            config.one_of(key, value)
        return config.plus(self.derive(config))

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def keys(self, config: Config) -> Keys:
        return {
            **Sum((self.stream, *self.wiring(self.mixer, self.ffn))).keys(config),
            **self.more_keys(config),
        }

    def differences(self, config: Config) -> Iterator[Difference]:
        if not self.in_llama_cpp:
            yield Difference(
                "model_type", f"llama.cpp does not load {self.name}; only ggufsmith runs this file."
            )
        yield from Sum(self.wiring(self.mixer, self.ffn)).differences(config)

    def blueprint(
        self,
        metadata: Metadata,
        vocabulary: int,
        present: Callable[[str, str, int], bool],
        exact: Mapping[str, Any],
        *,
        with_mtp: bool = True,
    ) -> Blueprint:
        s = Settings(metadata, vocabulary, present, self.stream.norm_bias, exact)
        sublayers = self.wiring(self.mixer, self.ffn)
        stream = self.stream.sized(s)
        blocks = []
        count = s.blocks if with_mtp else s.layers
        order = stream.loop.order(s) if stream.loop else [*map(s.at, range(count))]
        for layer in order:
            own = sublayers if layer.layer < s.layers else as_mtp_layer(sublayers)
            sized = (sublayer.sized(layer) for sublayer in own)
            blocks.append(tuple(sublayer for sublayer in sized if sublayer.parts or sublayer.scale))
        return Blueprint(s, stream, tuple(blocks), tuple(order))

    def check(self, source: WeightSource) -> Blueprint:
        """The blueprint of a GGUF, whose keys and tensors must fit it. The keys may count MTP layers that are
        in a file of their own."""
        metadata = source.metadata
        tokens = len(metadata.read("tokenizer.ggml.tokens", list, []))
        vocabulary = tokens or metadata.read(f"{metadata.architecture}.vocab_size", int)

        def present(name: str, flag: str, rows: int) -> bool:
            return name in source.tensors and rows in (0, source.tensors[name].rows)

        drafting = mtp_tensors(source)
        drafts = bool(self.mtp_layer and drafting)
        blueprint = self.blueprint(metadata, vocabulary, present, source.exact, with_mtp=drafts)
        if drafting and not any(".nextn." in name for name in drafting):
            raise blueprint.settings.unsupported("nextn_predict_layers")  # it counts ordinary layers
        blueprint.check(source)
        return replace(blueprint, rotations=hadamard_rotations(source))

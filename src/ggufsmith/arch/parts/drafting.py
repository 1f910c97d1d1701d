"""The parts of drafters that read a target model's states: Gemma 4's assistant, and DFlash."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.attention import Attention, SharingAttention
from ggufsmith.arch.parts.base import Slot, norm_slot
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role

TARGET_WIDTH = "embedding_length_out"
_CAUSAL = "attention.causal"
_FEATURE_LAYERS = "target_layers"
# llama.cpp does not apply these to DFlash's logits. They leave the order of the tokens as it is.
LOGIT_FACTORS = "output_multiplier", "final_logit_softcapping"


def _without(s: Settings, key: str) -> Settings:
    return replace(s, metadata=Metadata({name: x for name, x in s.metadata.items() if name != s.name(key)}))


@dataclass(frozen=True)
class AssistantStream(Stream):
    """The ends of Gemma 4's assistant, which project from the target's width and back.

    The input is the target's embedding of a token, joined to the target's last state before that token. The
    assistant's own embedding serves only as its head.
    """

    target_width: int = 0

    def keys(self, config: Config) -> Keys:
        target_width = config.count("backbone_hidden_size")
        if target_width == config.count("hidden_size"):
            raise config.unsupported("backbone_hidden_size", "llama.cpp needs it to differ from hidden_size.")
        return {**super().keys(config), TARGET_WIDTH: target_width}

    def differences(self, config: Config) -> Iterator[Difference]:
        if config.flag("use_ordered_embeddings"):
            text = "llama.cpp drafts from all tokens, and not only from the best clusters of them."
            yield Difference("use_ordered_embeddings", text, tolerated=True)

    def sized(self, s: Settings) -> Stream:
        return Stream.sized(replace(self, target_width=s.count(TARGET_WIDTH)), _without(s, TARGET_WIDTH))

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from super().slots(s)
        yield Slot(Role.DRAFT_INPUT, (s.hidden, 2 * self.target_width))
        yield Slot(Role.DRAFT_OUTPUT, (self.target_width, s.hidden))


@dataclass(frozen=True)
class TargetAttention(SharingAttention):
    """Attention to the keys and values of the target's last sliding layer, or of its last full one."""

    def keys(self, config: Config) -> Keys:
        keys = super().keys(config.plus({"num_kv_shared_layers": 0}))
        return {**keys, "attention.shared_kv_layers": config.layers}

    def sized(self, s: Settings) -> Attention:
        return replace(self._alone(s), takes=0)


@dataclass(frozen=True)
class DFlashStream(Stream):
    """The ends of a DFlash drafter, which uses the target's embedding and head.

    Its features are the inputs of the target's `feature_layers`, joined and projected. It drafts a block of
    `block_size` tokens at once. Chen et al., arXiv 2602.06036.
    """

    feature_layers: tuple[int, ...] = ()
    block_size: int = 0

    def keys(self, config: Config) -> Keys:
        outputs = config.numbers("target_layer_ids")
        if not outputs or outputs != sorted({int(layer) for layer in outputs}):
            raise config.invalid("target_layer_ids", "a rising list of layers")
        scale = config.real_or_zero("input_embedding_scale")
        return {
            **super().keys(config),
            **({"embedding_scale": scale} if scale else {}),
            "block_size": config.count("block_size"),
            _FEATURE_LAYERS: [int(layer) + 1 for layer in outputs],
        }

    def differences(self, config: Config) -> Iterator[Difference]:
        for key in filter(config.real_or_zero, LOGIT_FACTORS):
            text = f"llama.cpp ignores {key}, which changes a draft's probabilities and not its top token."
            yield Difference(key, text, tolerated=True)

    def sized(self, s: Settings) -> Stream:
        layers = s.metadata.read(s.name(_FEATURE_LAYERS), list)
        if not layers or not all(type(layer) is int and layer >= 0 for layer in layers):
            raise invalid(f"{s.name(_FEATURE_LAYERS)} is {layers}")
        s.refuse("attention.value_scale", unless=1)
        for key in ("expert_count", "hyper_connection.count"):  # of later variants, with other layers
            s.refuse(key, unless=0)
        stream = replace(self, feature_layers=tuple(layers), block_size=s.count("block_size", 16, least=2))
        return replace(Stream.sized(stream, s), embedding_scale=s.real("embedding_scale", 0.0) or 1)

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.DRAFT_FEATURES, (s.hidden, len(self.feature_layers) * s.hidden))
        yield norm_slot(s, Role.DRAFT_FEATURE_NORM)
        yield norm_slot(s, Role.OUTPUT_NORM)


@dataclass(frozen=True)
class BlockAttention(Attention):
    """Attention to the target's features before a block, and to the block itself.

    A block's tokens all see each other unless the file says `causal`, which then holds for every layer.
    """

    def keys(self, config: Config) -> Keys:
        keys = super().keys(config.plus({"is_causal": None}))
        return {**keys, _CAUSAL: True} if all(config.values["causal_layers"]) else keys

    def differences(self, config: Config) -> Iterator[Difference]:
        yield from super().differences(config)
        if len(set(config.values["causal_layers"])) > 1:
            text = "llama.cpp lets a block's tokens see later ones in all layers, and not only in full ones."
            yield Difference("is_causal", text, tolerated=True)

    def sized(self, s: Settings) -> Attention:
        return replace(super().sized(_without(s, _CAUSAL)), causal=s.flag(_CAUSAL, False))

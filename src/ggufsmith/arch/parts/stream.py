"""What a model has outside its layers, and the kind of norm that it uses everywhere."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Part, Slot, norm_slot
from ggufsmith.arch.parts.depth import Loop
from ggufsmith.arch.parts.pooling import DenseModules, FoldedRanker, OutputProjection, Ranker
from ggufsmith.arch.settings import Settings, Wanted
from ggufsmith.formats.roles import Role

ROPE_SWITCH = "rope.scaling.finetuned"  # as Granite uses it
_SMALL_EPSILON = 1e-5
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@dataclass(frozen=True)
class Stream(Part):
    """The residual stream's two ends, the embeddings and the head, and the kind of norm used throughout.

    `head` is what llama.cpp demands: a matrix of its "own", one "tied" to the embedding, or "either". An
    encoder has "none". `softcap` is the default for a file without that key, and None ignores the key.
    """

    centered: bool = False  # layer norm, and not RMS norm
    norm_bias: Wanted = False
    multipliers: bool = False  # of the embeddings, each sublayer's result and the logits
    required_multipliers: tuple[str, ...] = ("logit_scale",)  # llama.cpp does not take these for 1 if absent
    optional_rope: bool = False  # beside those, a key that disables RoPE is obeyed
    scaled_logits: bool = False  # `logit_scale` multiplies them
    root_scaled: bool = False  # the embeddings, by the root of their width
    positions: bool = False  # learned
    token_types: bool = False
    embedding_norm: Role | None = None
    plain_embedding_norm: bool = False  # without a weight
    normed_images: bool = True  # as the embeddings are
    padded: bool = False  # the embedding and the head may have rows past the vocabulary
    centered_drafts: bool = False  # an MTP layer ends in a layer norm
    loop: Loop | None = None
    final_norm: Role | None = Role.OUTPUT_NORM
    head: Literal["either", "own", "tied", "none"] = "either"
    head_bias: bool = False
    softcap: float | None = None
    always_capped: bool = False  # llama.cpp does not take a `softcap` of 0 for none
    fixed_cap: bool = False  # llama.cpp takes `softcap`, whatever the file says
    ignored_epsilon: bool = False  # llama.cpp takes it for 0, which only a small one can bear
    both_epsilons: bool = False  # llama.cpp reads the layer norm's key too
    ranker: Ranker | None = FoldedRanker()  # how the model would score, as a reranker  # noqa: RUF009
    dense_modules: DenseModules | None = None
    projection: OutputProjection | None = None

    epsilon: float = 0
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_divisor: float = 1

    @property
    def _epsilon_key(self) -> str:
        return "attention.layer_norm_epsilon" if self.centered else "attention.layer_norm_rms_epsilon"

    def keys(self, config: Config) -> Keys:
        keys: dict[str, bool | int | float] = {
            "block_count": config.layers,
            "context_length": config.count("max_position_embeddings"),
            "embedding_length": config.count("hidden_size"),
            self._epsilon_key: config.real("rms_norm_eps"),
        }
        if self.ignored_epsilon and config.real("rms_norm_eps") > _SMALL_EPSILON:
            raise config.unsupported("rms_norm_eps", "llama.cpp takes it for 0 in this family.")
        if self.both_epsilons:
            keys["attention.layer_norm_epsilon"] = config.real("rms_norm_eps")
        if self.multipliers:
            keys |= {key: config.real(name) for key, name in _MULTIPLIERS.items() if config.has(name)}
        if self.scaled_logits:
            keys["logit_scale"] = config.real("logit_scale")
        if self.softcap is not None:
            keys["final_logit_softcapping"] = config.real_or_zero("final_logit_softcapping")
        if self.head == "none":
            keys["attention.causal"] = False
        if self.head == "none" or config.values.get("pooling_type"):
            keys["pooling_type"] = config.count_or_zero("pooling_type")
        return {**keys, **{key: x for part in self._others for key, x in part.keys(config).items()}}

    @property
    def _others(self) -> list[Part]:
        return [part for part in (self.loop, self.ranker, self.dense_modules, self.projection) if part]

    def sized(self, s: Settings) -> "Stream":
        def multiplier(key: str) -> float:
            return (s.real(key, 0.0) if self.multipliers else 0) or 1.0

        for key in self.required_multipliers if self.multipliers else ():
            if not s.states(key):
                raise s.unsupported(key)
        if self.multipliers and not self.optional_rope and not s.flag(ROPE_SWITCH, True):
            raise s.unsupported(ROPE_SWITCH)
        if self.ignored_epsilon and s.real(self._epsilon_key) > _SMALL_EPSILON:
            raise s.unsupported(self._epsilon_key)
        if self.scaled_logits and not s.real("logit_scale"):
            raise s.unsupported("logit_scale")
        if self.multipliers and 0 in s.metadata.read(s.name("deepstack_mapping"), list, []):
            raise s.unsupported("deepstack_mapping")  # 0 adds a text's own embeddings to a later layer
        if self.fixed_cap:
            s.refuse("final_logit_softcapping", unless=self.softcap)
        if self.always_capped and not s.real("final_logit_softcapping", self.softcap):
            raise s.unsupported("final_logit_softcapping")
        if not self.projection:
            s.refuse("embedding_length_out", unless=s.hidden)
        return replace(
            self,
            loop=self.loop and self.loop.sized(s),
            ranker=self.ranker and self.ranker.sized(s),
            dense_modules=self.dense_modules and self.dense_modules.sized(s),
            projection=self.projection and self.projection.sized(s),
            epsilon=s.real(self._epsilon_key),
            embedding_scale=s.hidden**0.5 if self.root_scaled else multiplier("embedding_scale"),
            residual_scale=multiplier("residual_scale"),
            logit_divisor=1 / s.real("logit_scale") if self.scaled_logits else multiplier("logit_scale"),
            softcap=None if self.softcap is None else s.real("final_logit_softcapping", self.softcap),
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.EMBEDDING, (s.vocabulary, s.hidden), padded=self.padded)
        if self.positions:
            yield Slot(Role.POSITIONS, (s.context, s.hidden))
        if self.token_types:
            yield Slot(Role.TOKEN_TYPES, (s.metadata.read("tokenizer.ggml.token_type_count", int), s.hidden))
        yield from (norm_slot(s, role) for role in (self.embedding_norm, self.final_norm) if role)
        if self.head in ("either", "own"):
            shape = s.vocabulary, s.hidden
            need: Literal["always", "optional"] = "always" if self.head == "own" else "optional"
            yield Slot(Role.OUTPUT, shape, self.head_bias, need, padded=self.padded)
        yield from (slot for part in self._others for slot in part.slots(s))


LAYER_NORMED = Stream(centered=True, norm_bias=True)

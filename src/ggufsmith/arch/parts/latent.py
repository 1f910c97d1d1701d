"""Multi-head latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.attention import causality
from ggufsmith.arch.parts.base import Cells, Footprint, Part, Slot
from ggufsmith.arch.parts.indexer import PooledIndexer, TokenIndexer
from ggufsmith.arch.parts.rope import Rope, rope_parameters
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role

_EPSILON = 1e-6  # of its norms in transformers, whatever the config says


@dataclass(frozen=True)
class LatentAttention(Part):
    """Multi-head latent attention (MLA), in which all heads read one short vector as both key and value.

    Each head's queries are projected into that latent space, and its results out of it.
    """

    rope: Rope = Rope(neox=False, partial=True, scalings=("yarn",), damping_unit=0.1)  # noqa: RUF009
    rotated: bool = True  # otherwise `rope` gives only the size of the part that all heads share
    indexer: TokenIndexer | PooledIndexer | None = None
    tempered: bool = False  # its queries may grow with their position, as TemperedAttention's do
    own_epsilon: bool = True  # transformers ignores the config's for its norms
    plain_at: tuple[int, ...] = (26, 27)  # with so many layers, llama.cpp takes queries to have one matrix

    heads: int = 0
    query_rank: int = 0
    rank: int = 0
    plain_size: int = 0  # of a head's query, without the part that is rotated
    value_size: int = 0
    scale: float = 0
    temperature: float = 0
    temperature_interval: int = 1
    causal: bool = True
    epsilon: float | None = None  # of its own norms, if not the stream's

    def keys(self, config: Config) -> Keys:
        rank = config.count("kv_lora_rank")
        rope_size = (config.count if self.rotated else config.count_or_zero)("qk_rope_head_dim")
        rope = self.rope.keys(config, rope_size)
        if "rope.scaling.type" in rope and (
            "rope.scaling.attn_factor" in rope or "rope.scaling.yarn_log_multiplier" not in rope
        ):
            raise rope_parameters(config).unsupported("mscale", "llama.cpp needs it to equal mscale_all_dim.")
        if config.layers in self.plain_at:
            config.one_of("q_lora_rank", None)
        return {
            "attention.head_count": config.heads,
            "attention.head_count_kv": config.counts("latent_heads", 1),
            "attention.q_lora_rank": config.count_or_zero("q_lora_rank"),
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + rope_size,
            "attention.value_length": rank,
            "attention.key_length_mla": config.count("qk_nope_head_dim") + rope_size,
            "attention.value_length_mla": config.count("v_head_dim"),
            **rope,
            **causality(config),
            **(self._temperature_keys(config) if self.tempered else {}),
            **(self.indexer.keys(config) if self.indexer else {}),
        }

    @staticmethod
    def _temperature_keys(config: Config) -> Keys:
        rope = rope_parameters(config)
        return {
            "attention.temperature_scale": rope.real_or_zero("llama_4_scaling_beta"),
            "attention.temperature_length": rope.count("original_max_position_embeddings"),
        }

    def differences(self, config: Config) -> Iterator[Difference]:
        yield from self.rope.differences(config)
        epsilon = config.real("rms_norm_eps")
        if self.own_epsilon and epsilon != _EPSILON:
            text = f"llama.cpp norms latent attention with an epsilon of {epsilon:g}, and not {_EPSILON:g}."
            yield Difference("rms_norm_eps", text, tolerated=epsilon <= 1e-5, settings={"epsilon": _EPSILON})

    def sized(self, s: Settings) -> "LatentAttention":
        if not s.states("attention.key_length_mla"):
            raise s.unsupported("attention.key_length_mla")
        temperature = s.real("attention.temperature_scale", 0.0)
        if temperature and not self.tempered:
            raise s.unsupported("attention.temperature_scale")
        size = s.count("attention.key_length_mla")
        has_shared_part = self.rotated or s.count("rope.dimension_count", size, least=0)
        rope = self.rope.sized(s, size) if has_shared_part else self.rope
        if not rope.yarn and rope.scaling_factor != 1:
            raise s.unsupported("rope.scaling.type")
        # Only in deepseek2 does llama.cpp take mscale to equal mscale_all_dim. Elsewhere it takes it for 1.
        damping = "rope.scaling.yarn_log_multiplier"
        if (
            rope.yarn
            and s.metadata.architecture != "deepseek2"
            and round(s.real(damping, 0.0), 6) not in (0, 0.1)
        ):
            raise s.unsupported(damping)
        if rope.scaling_factor < 1:
            raise s.unsupported("rope.scaling.factor")
        return replace(
            self,
            causal=s.flag("attention.causal", True),
            temperature=temperature,
            temperature_interval=s.count("attention.temperature_length") if temperature else 1,
            epsilon=s.exact.get("epsilon"),
            rope=rope,
            indexer=self.indexer and self.indexer.sized(s),
            heads=s.count("attention.head_count"),
            query_rank=0 if s.layers in self.plain_at else s.count_or_zero("attention.q_lora_rank"),
            rank=s.count("attention.kv_lora_rank"),
            plain_size=size - rope.size,
            value_size=s.count("attention.value_length_mla"),
            scale=(rope.magnitude * rope.damping if self.rotated else 1) ** 2 * size**-0.5,
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        queries = self.heads * (self.plain_size + self.rope.size)
        if self.query_rank:
            yield Slot(Role.LATENT_Q_DOWN, (self.query_rank, s.hidden), same_input_as=Role.LATENT_DOWN)
            yield Slot(Role.LATENT_Q_NORM, (self.query_rank,))
            yield Slot(Role.LATENT_Q_UP, (queries, self.query_rank))
        else:
            yield Slot(Role.ATTN_Q, (queries, s.hidden), same_input_as=Role.LATENT_DOWN)
        yield Slot(Role.LATENT_DOWN, (self.rank + self.rope.size, s.hidden), remembered=True)
        yield Slot(Role.LATENT_NORM, (self.rank,))
        yield Slot(Role.LATENT_K, (self.heads, self.rank, self.plain_size))
        yield Slot(Role.LATENT_V, (self.heads, self.value_size, self.rank))
        yield Slot(Role.ATTN_OUTPUT, (s.hidden, self.heads * self.value_size))
        if self.indexer:
            yield from self.indexer.slots(s)

    @property
    def cells(self) -> Cells:
        return Cells(1, self.rank + self.rope.size, self.rank, self.rope if self.rotated else None, self.rank)

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(
            2 * self.rank + self.rope.size, repeated=self.rank, working=2 * self.heads * self.rank
        )
        if self.indexer:
            yield from self.indexer.footprints(s)

    @property
    def extra_cached(self) -> int:
        return self.indexer.extra_cached if self.indexer else 0

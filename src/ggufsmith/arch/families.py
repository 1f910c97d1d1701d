"""The supported families."""

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.parts import Attention, Experts, Gated, Residual
from ggufsmith.arch.transforms import FirstOf, Half, Paired, Source, Stack
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.roles import Role

LLAMA = Family(
    name="llama",
    model_type="llama",
    hf_class="LlamaForCausalLM",
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    wiring=Residual(),
    mixer=Attention(),
    ffn=Gated(),
    tensors={
        Role.EMBEDDING: Source("model.embed_tokens"),
        Role.OUTPUT_NORM: Source("model.norm"),
        Role.OUTPUT: Source("lm_head"),
        Role.ATTN_NORM: Source("input_layernorm"),
        Role.ATTN_Q: Paired("self_attn.q_proj"),
        Role.ATTN_K: Paired("self_attn.k_proj"),
        Role.ATTN_V: Source("self_attn.v_proj"),
        Role.ATTN_OUTPUT: Source("self_attn.o_proj"),
        Role.FFN_NORM: Source("post_attention_layernorm"),
        Role.FFN_GATE: Source("mlp.gate_proj"),
        Role.FFN_UP: Source("mlp.up_proj"),
        Role.FFN_DOWN: Source("mlp.down_proj"),
    },
)

MISTRAL = LLAMA.variant(
    model_type="mistral",
    hf_class="MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    mixer=Attention(ignored_window=True),
)

_MIXTRAL_FUSED = Source("mlp.experts.gate_up_proj", bare=True)

MIXTRAL = MISTRAL.variant(
    model_type="mixtral",
    hf_class="MixtralForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    ffn=Experts(),
    tensors={
        Role.ROUTER: FirstOf(Source("block_sparse_moe.gate"), Source("mlp.gate")),
        Role.EXPERT_GATE: FirstOf(Stack("block_sparse_moe.experts.{expert}.w1"), Half(_MIXTRAL_FUSED, 0)),
        Role.EXPERT_UP: FirstOf(Stack("block_sparse_moe.experts.{expert}.w3"), Half(_MIXTRAL_FUSED, 1)),
        Role.EXPERT_DOWN: FirstOf(
            Stack("block_sparse_moe.experts.{expert}.w2"), Source("mlp.experts.down_proj", bare=True)
        ),
    },
)

GRANITE = LLAMA.variant(
    name="granite", model_type="granite", hf_class="GraniteForCausalLM", wiring=Residual(multipliers=True)
)

_GRANITE_FUSED = FirstOf(
    Source("block_sparse_moe.input_linear"), Source("block_sparse_moe.experts.gate_up_proj", bare=True)
)

GRANITE_MOE = GRANITE.variant(
    name="granitemoe",
    model_type="granitemoe",
    hf_class="GraniteMoeForCausalLM",
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    ffn=Experts(),
    tensors={
        Role.ROUTER: FirstOf(Source("block_sparse_moe.router.layer"), Source("block_sparse_moe.router")),
        Role.EXPERT_GATE: Half(_GRANITE_FUSED, 0),
        Role.EXPERT_UP: Half(_GRANITE_FUSED, 1),
        Role.EXPERT_DOWN: FirstOf(
            Source("block_sparse_moe.output_linear"), Source("block_sparse_moe.experts.down_proj", bare=True)
        ),
    },
)

FAMILIES = (LLAMA, MISTRAL, MIXTRAL, GRANITE, GRANITE_MOE)


def family_of_config(config: Config) -> Family:
    """Chosen by model_type, as transformers does, and by class where a config has none."""
    model_type = config.values.get("model_type")
    classes = config.values.get("architectures") or []
    for family in FAMILIES:
        if family.model_type == model_type or (model_type is None and classes == [family.hf_class]):
            return family
    raise UnsupportedError(
        f"{config.label} describes an unsupported family: "
        f"{classes[0] if isinstance(classes, list) and classes else 'no class'} (model_type {model_type})",
        f"Supported: {', '.join(family.hf_class for family in FAMILIES)}. "
        "A GGUF of another family can be quantized with --imatrix and --no-validate.",
    )


def family_of_gguf(metadata: Metadata) -> Family:
    name = metadata.architecture
    has_experts = bool(metadata.find(f"{name}.expert_count", int))
    for family in FAMILIES:
        if family.name == name and isinstance(family.ffn, Experts) == has_experts:
            return family
    raise UnsupportedError(
        f"ggufsmith cannot run the architecture {name!r}" + " with experts" * has_experts,
        f"It runs {', '.join(dict.fromkeys(family.name for family in FAMILIES))}.",
    )

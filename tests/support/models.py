"""The tiny random models: one for each family, and more for the forms that a family takes."""

from support.tokenizers import VOCABULARY

BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.06,
    "max_position_embeddings": 1024,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.09,
    "logits_scaling": 1.5,
}
YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 32.0, "original_max_position_embeddings": 32}
DAMPED = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
FACTORS = {"long_factor": [1 + i / 4 for i in range(24)], "short_factor": [1 + i / 40 for i in range(24)]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **FACTORS}
TIED = {"tie_word_embeddings": True}
MHA = {"num_key_value_heads": None}
HEAD = {"head_dim": 96}
NO_WIDTH = MHA | {"intermediate_size": None}

ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS = ROUTED | {"num_experts": 4}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
GROUPED = ROUTED | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
LATENT = {
    **{"num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 96, "kv_lora_rank": 64},
    **{"qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 48},
}
SLIDING = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = SLIDING | {"head_dim": 32, "global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [16, 16, 16]}}
CONTIGUOUS_SECTIONS = {
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
}
INDEXED = {"index_topk": 140, "index_n_heads": 32, "index_head_dim": 64}
CONVOLVED = {"layer_types": ["conv", "full_attention"]}
NEMOTRON = {
    **{"num_hidden_layers": None, "head_dim": 96, "chunk_size": 32},
    **{"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 32, "n_groups": 2},
}
NEMOTRON_MOE = NEMOTRON | ROUTED | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 96}

# name: model_type, tokenizer, settings. A setting of None is left to the family.
MODELS = {
    "llama": ("llama", "smollm", {}),
    "llama1": ("llama", "tokenizer.model", {"num_key_value_heads": 4}),
    "llama2-linear": (
        "llama",
        "tokenizer.json",
        {
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 20000.0},
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "llama3": ("llama", "llama-bpe", {"rope_parameters": LLAMA3_ROPE, **TIED}),
    "odd": ("llama", "smollm", {"hidden_size": 96, "intermediate_size": 200, "vocab_size": VOCABULARY + 7}),
    "mistral": ("mistral", "tekken", HEAD | {"sliding_window": 1024}),
    "mixtral": ("mixtral", "tokenizer.json", {"num_local_experts": 8, "intermediate_size": 256}),
    "mistral3": ("ministral3", "tekken", HEAD | {"rope_parameters": DAMPED | {"llama_4_scaling_beta": 0.2}}),
    "granite": ("granite", "gpt-2", {**MULTIPLIERS, "attention_bias": True, **TIED}),
    "granitemoe": (
        "granitemoe",
        "gpt-2",
        {**MULTIPLIERS, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 256},
    ),
    "smollm3": ("smollm3", "llama-bpe", {"num_hidden_layers": 4}),
    "olmo2": ("olmo2", "dbrx", {}),
    "olmo3": (
        "olmo3",
        "dbrx",
        {
            "num_hidden_layers": 4,
            "sliding_window": 32,
            "rope_scaling": YARN | {"rope_theta": 5e5, "attention_factor": 1.2},
        },
    ),
    "phi3": ("phi3", "phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
    "phi3-short": (
        "phi3",
        "gpt-4o",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 512, **TIED},
    ),
    "stablelm": ("stablelm", "gpt-2", {"use_qkv_bias": True}),
    "stablelm-parallel": ("stablelm", "qwen2", {"use_parallel_residual": True, "qk_layernorm": True}),
    "qwen2": ("qwen2", "qwen2", TIED),
    "qwen2moe": ("qwen2_moe", "qwen2", SHARED | TIED),
    "qwen3": ("qwen3", "qwen2", HEAD | {"rope_parameters": YARN}),
    "qwen3moe": ("qwen3_moe", "qwen2", HEAD | EXPERTS | {"norm_topk_prob": True}),
    "qwen3vl": ("qwen3_vl_text", "qwen2", HEAD | SECTIONS),
    "qwen3vlmoe": ("qwen3_vl_moe_text", "qwen2", HEAD | EXPERTS | SECTIONS),
    "qwen3next": ("qwen3_next", "qwen2", DELTA | SHARED),
    "qwen35": ("qwen3_5_text", "qwen35", DELTA | TIED),
    "qwen35moe": ("qwen3_5_moe_text", "qwen35", DELTA | SHARED | {"intermediate_size": None}),
    "gemma": ("gemma", "gemma", HEAD),
    "gemma2": (
        "gemma2",
        "gemma",
        HEAD | SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "gemma3_text",
        "gemma",
        HEAD | SLIDING | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        "gemma4",
        {
            **GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": SLIDING["layer_types"] * 2,
            "final_logit_softcapping": 5.0,
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        "gemma4",
        {
            **GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", "gemma4", GEMMA4 | {"vocab_size_per_layer_input": None}),
    "deepseek2": (
        "deepseek_v2",
        "deepseek-llm",
        LATENT | ROUTED | {"n_routed_experts": 4, "q_lora_rank": False, "rope_parameters": DAMPED},
    ),
    "deepseek3": ("deepseek_v3", "deepseek-v3", LATENT | GROUPED | {"rope_parameters": DAMPED}),
    "glm4-lite": ("glm4_moe_lite", "dbrx", LATENT | ROUTED | {"n_routed_experts": 4, "rms_norm_eps": 1e-6}),
    "glm4moe": ("glm4_moe", "dbrx", HEAD | GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    "gpt-oss": (
        "gpt_oss",
        "gpt-4o",
        {
            **HEAD,
            "sliding_window": 32,
            "rope_parameters": YARN,
            "intermediate_size": 256,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
    "lfm2": ("lfm2", "llama-bpe", CONVOLVED),
    "lfm2moe": (
        "lfm2_moe",
        "llama-bpe",
        CONVOLVED | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "mamba": ("mamba", "gpt-2", NO_WIDTH | {"num_attention_heads": None, "max_position_embeddings": None}),
    "nemotron_h": ("nemotron_h", "tekken", NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h_moe": (
        "nemotron_h",
        "tekken",
        NEMOTRON_MOE | {"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5},
    ),
    "nemotron-latent": (
        "nemotron_h",
        "tekken",
        NEMOTRON_MOE | {"hybrid_override_pattern": "M*E", "moe_latent_size": 128},
    ),
    "gpt2": ("gpt2", "gpt-2", NO_WIDTH),
    "starcoder": ("gpt_bigcode", "smollm", NO_WIDTH),
    "starcoder2": ("starcoder2", "smollm", {}),
    "phi2": ("phi", "gpt-2", {}),
    "gptneox": ("gpt_neox", "gpt-2", MHA),
    "gptneox-in-turn": ("gpt_neox", "gpt-2", MHA | {"use_parallel_residual": False}),
    "bloom": ("bloom", "bloom", NO_WIDTH | {"hidden_size": 384, "num_attention_heads": 6}),
    "falcon": ("falcon", "falcon", NO_WIDTH),
    "falcon-40b": ("falcon", "falcon", NO_WIDTH | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "mpt": ("mpt", "gpt-2", NO_WIDTH | {"max_position_embeddings": None, "attn_config": {"clip_qkv": 1.5}}),
    "gptj": ("gptj", "gpt-2", NO_WIDTH | {"rotary_dim": 16}),
    "persimmon": ("persimmon", "unigram", MHA),
    "bert": ("bert", "wordpiece", MHA),
    "nomic-bert": ("nomic_bert", "wordpiece", MHA | {"pad_token_id": 0}),
    "roberta": ("roberta", "roberta", MHA | {"pad_token_id": 900, "max_position_embeddings": 1925}),
    "xlm-roberta": (
        "xlm-roberta",
        "xlm-roberta",
        MHA | {"pad_token_id": 900, "max_position_embeddings": 1925, "type_vocab_size": 1},
    ),
    "modern-bert": (
        "modernbert",
        "roberta",
        MHA | {"num_hidden_layers": 4, "local_attention": 32, "pad_token_id": 0},
    ),
    "gemma-embedding": ("gemma3_text", "gemma", HEAD | SLIDING | {"use_bidirectional_attention": True}),
}

GRANITE_HYBRID = {
    **MULTIPLIERS,
    **{"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 256},
    **{"mamba_n_heads": 8, "mamba_d_state": 32, "mamba_n_groups": 2, "mamba_chunk_size": 32},
}
LAGUNA_ROPE = {
    "full_attention": YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e4, "partial_rotary_factor": 1.0},
}
LLAMA4 = HEAD | {"intermediate_size": 256, "intermediate_size_mlp": 512, "num_local_experts": 4}
INKLING = {
    **ROUTED,
    **{
        "intermediate_size": None,
        "n_routed_experts": 4,
        "n_layers_per_attn_res_block": 2,
        "route_scale": 2.0,
    },
    **{"num_hidden_layers": 3, "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"]},
    **{"head_dim": 64, "swa_head_dim": 32, "swa_num_attention_heads": 8, "swa_num_key_value_heads": 4},
    **{"sliding_window_size": 32, "rel_extent": 50, "log_scaling_n_floor": 20, "eos_token_id": None},
    **{"qk_l2_clip_threshold": 5.0, "rel_l2_clip_threshold": 4.0, "mlp_up_softcap": 2.0},
    **{"vocab_size": VOCABULARY + 8, "unpadded_vocab_size": VOCABULARY, "final_logit_softcapping": 5.0},
}
# Only `make test-all` has these. Indexers keep nearly all tokens, since half precision can flip a choice.
FURTHER = {
    "seed_oss": ("seed_oss", "seed-coder", HEAD),
    "glm4": ("glm4", "dbrx", HEAD),
    "cohere2": ("cohere2", "smollm", SLIDING | {"logit_scale": 0.7}),
    "olmoe": ("olmoe", "gpt-2", MHA | {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}),
    "minimax-m2": (
        "minimax_m2",
        "gpt-4o",
        HEAD | {"rotary_dim": 48, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256},
    ),
    "ernie-moe": (
        "ernie4_5_moe",
        "tokenizer.json",
        {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    ),
    "hy_v3": ("hy_v3", "deepseek-v3", HEAD | EXPERTS),
    "llama4": (
        "llama4_text",
        "gpt-4o",
        LLAMA4 | {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "rope_parameters": LLAMA3_ROPE},
    ),
    "granitehybrid": (
        "granitemoehybrid",
        "dbrx",
        GRANITE_HYBRID | {"num_local_experts": 4, "intermediate_size": 64},
    ),
    "granitehybrid-dense": (
        "granitemoehybrid",
        "dbrx",
        GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "muse-glimmer": (
        "muse_glimmer_text",
        "gpt-4o",
        {
            **HEAD,
            "sliding_window": 32,
            "qk_scale_factor": 1.3,
            "output_multiplier": 0.8,
            "final_logit_softcapping": 5.0,
        },
    ),
    "laguna": (
        "laguna",
        "qwen2",
        {
            **HEAD,
            **SHARED,
            "sliding_window": 32,
            "layer_types": ["full_attention", "sliding_attention"],
            "num_attention_heads_per_layer": [4, 6],
            "rope_parameters": LAGUNA_ROPE,
            "moe_routed_scaling_factor": 2.5,
        },
    ),
    "laguna-full": ("laguna", "qwen2", HEAD | SHARED | {"gating": "per-element"}),
    "lfm3": (
        "lfm3",
        "llama-bpe",
        {
            **HEAD,
            "num_hidden_layers": 3,
            "sliding_window": 32,
            "layer_types": ["conv", *SLIDING["layer_types"]],
        },
    ),
    "kimi-linear": (
        "kimi_linear",
        "gpt-4o",
        {
            **LATENT,
            **ROUTED,
            "q_lora_rank": False,
            "num_local_experts": 4,
            "rms_norm_eps": 1e-6,
            "linear_head_dim": 32,
            "linear_num_heads": 4,
            "layer_types": DELTA["layer_types"],
        },
    ),
    "glm-dsa": (
        "glm_moe_dsa",
        "dbrx",
        {
            **LATENT,
            **ROUTED,
            "n_routed_experts": 4,
            "rms_norm_eps": 1e-6,
            "indexer_types": ["full", "shared"],
            "index_topk": 140,
            "index_n_heads": 32,
            "index_head_dim": 64,
        },
    ),
    "qwen4exp": (
        "qwen4_exp_text",
        "qwen35",
        {
            **DELTA,
            **SHARED,
            "intermediate_size": None,
            "output_gate_type": "sigmoid",
            "hc_lowrank": 32,
            "ple_layer_ids": [1],
            "ngram_vocab_size_base": 300,
            "heads_per_ngram": 2,
            "split_ngram_parts": 3,
            "eos_token_id": 44,
            "indexer_n_heads": 16,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 64,
            "indexer_budget": 140,
            "indexer_compress_ratio": 4,
        },
    ),
    "deepseek4": (
        "deepseek_v4",
        "deepseek-v3",
        {
            **ROUTED,
            "intermediate_size": None,
            "n_routed_experts": 4,
            "num_hash_layers": 1,
            "swiglu_limit": 1.5,
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128],
            "sliding_window": 32,
            "rope_scaling": YARN,
            "num_key_value_heads": 1,
            "head_dim": 128,
            "qk_rope_head_dim": 32,
            "q_lora_rank": 96,
            "o_groups": 2,
            "o_lora_rank": 64,
            "index_n_heads": 32,
            "index_head_dim": 64,
            "index_topk": 35,
        },
    ),
    "inkling2": ("inkling2_text", "gpt-4o", INKLING),
    "inkling2-loop": (
        "inkling2_loop_text",
        "gpt-4o",
        {
            **INKLING,
            "n_layers_per_attn_res_block": 1,
            "loop_layer_index_start": 1,
            "loop_layer_index_end": 3,
            "loop_gate_rank": 32,
            "layer_types": ["hybrid", "hybrid_sliding", "hybrid"],
        },
    ),
    "qwen2vl": ("qwen2_vl_text", "qwen2", CONTIGUOUS_SECTIONS),
    "qwen2.5vl": ("qwen2_5_vl_text", "qwen2", CONTIGUOUS_SECTIONS | TIED),
    "exaone4": (
        "exaone4",
        "gpt-2",
        TIED
        | {"sliding_window": False, "layer_types": ["full_attention"] * 2, "rope_parameters": LLAMA3_ROPE},
    ),
    "mimo2": (
        "mimo_v2_flash",
        "qwen2",
        {
            **ROUTED,
            **HEAD,
            "n_routed_experts": 4,
            "num_key_value_heads": 1,
            "v_head_dim": 64,
            "sliding_window": 32,
        },
    ),
    "mistral4": (
        "mistral4",
        "tekken",
        {
            **LATENT,
            **ROUTED,
            "n_routed_experts": 4,
            "first_k_dense_replace": 0,
            "qk_nope_head_dim": 32,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        },
    ),
    "deepseek32": (
        "deepseek_v32",
        "deepseek-v3",
        {**LATENT, **GROUPED, **INDEXED, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm5-next": (
        "glm5_next_text",
        "dbrx",
        {
            **LATENT,
            **ROUTED,
            **INDEXED,
            **{"first_k_dense_replace": None, "qk_rope_head_dim": 0, "n_routed_experts": 4, "index_kpool": 4},
            **{"linear_head_dim": 32, "linear_num_heads": 4, "swiglu_limit": 2.0},
            "layer_types": ["linear_attention", "indexed_attention"],
            "mlp_layer_types": ["dense", "sparse"],
        },
    ),
    "falcon-h1": (
        "falcon_h1",
        "llama-bpe",
        {
            **HEAD,
            **{"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_state": 32, "mamba_n_groups": 2},
            **{"mamba_chunk_size": 32, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
            **{"embedding_multiplier": 5.6, "lm_head_multiplier": 0.8, "mlp_multipliers": [0.9, 0.6]},
            **{"attention_in_multiplier": 1.1, "attention_out_multiplier": 0.9, "key_multiplier": 0.4},
            **{
                "ssm_in_multiplier": 1.25,
                "ssm_out_multiplier": 0.3,
                "ssm_multipliers": [0.7, 0.5, 0.4, 1.0, 0.8],
            },
        },
    ),
    "gemma3n": (
        "gemma3n_text",
        "tokenizer.json",
        {
            **SLIDING,
            **{"head_dim": 64, "vocab_size_per_layer_input": 768, "num_kv_shared_layers": 0},
            "activation_sparsity_pattern": [0.95, 0.95],
        },
    ),
    "gemma-embedding2": (  # google/embeddinggemma-2
        "embedding_gemma2_text",
        "gemma4",
        {
            **SLIDING,
            "head_dim": 32,
            "per_layer_config": {"1": {"head_dim": 64, "num_key_value_heads": 1}},
            "hidden_size_per_layer_input": 32,
            "embedding_dim": 384,
        },
    ),
}
MODELS |= FURTHER

# Their indexers keep few tokens. They are compared in single precision alone.
SPARSE = {
    f"{name}-sparse": (*MODELS[name][:2], MODELS[name][2] | {key: count})
    for name, key, count in (
        ("glm-dsa", "index_topk", 20),
        ("qwen4exp", "indexer_budget", 20),
        ("deepseek4", "index_topk", 5),
        ("deepseek32", "index_topk", 20),
        ("glm5-next", "index_topk", 20),
    )
}

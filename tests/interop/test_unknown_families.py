"""A family that we lack is planned as the newest llama-quantize plans it."""

import re

import pytest
from support.ggufs import hollow
from support.newest import Refused

from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.quant.planner import Overrides, make_plan
from ggufsmith.quant.presets import PRESETS

IN_A_LAYER = """
ffn_gate_tid2eid engram_gate attn_ve_gate attn_gate mudd_q k_conv q_clip attn_res_query attn_rel_bias
loop_gate ffn_router_down conv2d_spatial conv_dw indexer.k_proj indexer.q_proj indexer.attn_k
indexer.attn_q_b indexer.proj indexer_compressor_gate indexer_compressor_ape attn_pass_lora hc_attn_fn
ssm_f_a ssm_g_b ssm_beta attn_k_b attn_kv_a_mqa attn_q_a attn_q_b nextn.eh_proj ffn_latent_up
"""
OUTSIDE = "a.conv1d.0 a.gen.wav.quant.0 a.rvq.codebook sam.pos_embd decision.head depth_mem_in cont_in"
TENSORS = dict.fromkeys([*(f"blk.0.{name}" for name in IN_A_LAYER.split()), *OUTSIDE.split()], (256, 256))
ARCHITECTURES = (
    "glm5-next inkling2 limite metis16 muse-spark vllm-decision2 xing4_0 qwen4exp glm-dsa kimi-linear"
)


def loadable(newest, path, architecture):
    """It is given each key that llama.cpp asks for."""
    stated = {"rope.dimension_sections": [4, 4, 4, 0], "hyper_connection.count": 4}
    stated |= (
        {"attention.sliding_window_pattern": [True, False] * 2}
        if architecture[:4] in ("inkl", "muse")
        else {}
    )
    for _ in range(50):
        hollow(path, architecture, layers=4, experts=4, more=TENSORS, stated=stated)
        try:
            newest.planned_types(path, PRESETS["Q8_0"].file_type)
            return path
        except Refused as log:
            asked = re.search(
                rf"(array )?key (?:not found in model: )?{architecture}\.(\S+)(?:.*expected type (\w+))?",
                str(log),
            )
            assert asked, log
            stated[asked[2]] = {"f32": 1.0, "bool": True, "arr": [1] * 4}.get(
                "arr" if asked[1] else asked[3], 2
            )
    pytest.fail("it asks for ever more keys")


@pytest.mark.full
@pytest.mark.parametrize("architecture", ARCHITECTURES.split())
def test_its_presets_are_llama_quantizes(newest, out, architecture):
    source = read_gguf(loadable(newest, out, architecture))
    for preset in (PRESETS[name] for name in ("Q2_K", "Q4_K_M", "IQ4_XS", "Q8_0", "MXFP4_MOE", "BF16")):
        plan = make_plan(source, preset, Overrides(), has_imatrix=False).tensors
        assert {name: x.type.name for name, x in plan.items()} == newest.planned_types(out, preset.file_type)

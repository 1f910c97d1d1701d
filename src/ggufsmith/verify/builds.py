"""Which builds of llama.cpp compute a file, and which of its tensors none of them takes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gguf import MODEL_ARCH_NAMES, MODEL_TENSORS, TENSOR_NAMES

from ggufsmith.arch.families.drafters import DRAFTERS
from ggufsmith.arch.family import NOVEMBER_2026, Family
from ggufsmith.arch.hadamard import hadamard_rotations
from ggufsmith.arch.parts.feed_forward import ACTIVATION
from ggufsmith.arch.parts.pooling import FoldedRanker
from ggufsmith.arch.parts.window import PATTERN
from ggufsmith.arch.registry import FAMILIES, is_reranker
from ggufsmith.base.errors import GgufsmithError, listing
from ggufsmith.formats.joined import JOINED, RECENT_JOINS, optional_joins
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.mtp import holds_only_mtp, mtp_tensors
from ggufsmith.formats.roles import Role, is_idle, layer_of
from ggufsmith.formats.source import WeightSource

_ARCHITECTURES = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}
# Tensors that the newest llama.cpp takes in more architectures than the gguf package lists them for.
_UNLISTED = (
    r"output|rope_freqs|dense_[23]|cls\.output|blk\.\d+\.(attn_(q|k|v|qkv|qkv_gate)|ssm_beta_alpha"
    r"|post_attention_norm|ffn_(gate|up|gate_up)_exps|ffn\.act\.scales|nextn\.\w+)"
)
_ALWAYS_JOINED_EXPERTS = "inkling2", "inkling2_loop"
# llama.cpp loads that tensor in the first two, and then crashes. In the last it refuses the file.
_WITHOUT_JOINED_QKV = "qwen4exp", "glm5-next", "gemma-embedding2"


def _tensors_of(source: WeightSource, roles: set[Role]) -> list[str]:
    return [name for name in source.tensors if any(name == role.tensor(layer_of(name)) for role in roles)]


def _keys_for_newer_builds(source: WeightSource, family: Family) -> list[str]:
    """The keys that change this model, and that build 9222 ignores."""
    metadata = source.metadata
    keys = [f"{metadata.architecture}.{key}" for key in (ACTIVATION, PATTERN)]
    keys = [key for key in keys if key in metadata and isinstance(metadata[key].data, str | list)]
    found = []
    for key in keys:
        without = replace(source, metadata=Metadata({k: value for k, value in metadata.items() if k != key}))
        with suppress(GgufsmithError):  # a key that the model cannot do without is one that every build reads
            if family.check(without).blocks != family.check(source).blocks:
                found.append(key)
    return found


def build_limits(source: WeightSource) -> Iterator[str]:
    """Each reason why a sound file does not run in every llama.cpp from build 9222 on."""
    architecture = source.metadata.architecture
    family = next((family for family in (*FAMILIES, *DRAFTERS) if family.name == architecture), None)
    drafting = mtp_tensors(source)
    if not (family.in_llama_cpp if family else architecture in _ARCHITECTURES):
        yield f"llama.cpp is not known to load the architecture {architecture!r}"
    if family and family.since:
        yield f"llama.cpp is known to load the architecture {architecture!r} since {family.since}"
    elif family and (ignored := _keys_for_newer_builds(source, family)):
        yield f"llama.cpp is known to obey {listing(ignored)} since {NOVEMBER_2026}; build 9222 does not"
    if family and isinstance(family.stream.ranker, FoldedRanker) and is_reranker(source):
        yield (
            f"llama.cpp is known to score by this reranker's last token since {NOVEMBER_2026}; "
            "build 9222 does not"
        )
    if holds_only_mtp(source):
        yield (
            f"the file holds only MTP layers, which llama.cpp is known to load since {NOVEMBER_2026}, "
            "as a draft beside the model's own file"
        )
    elif family and family.mtp_since and drafting:
        yield f"llama.cpp is known to load these MTP layers since {family.mtp_since}"
    if joined := _tensors_of(source, set(RECENT_JOINS.get(architecture, ()))):
        yield f"llama.cpp is known to load these joined tensors since {NOVEMBER_2026}: {listing(joined, 2)}"
    scales = [name for name in source.tensors if name.endswith((".k_scale", ".v_scale"))]
    rotated = hadamard_rotations(source)
    if rotated:
        older = "refuses the file" if scales else "loads the file, and writes nonsense"
        yield (
            f"the weights are rotated (prism.hadamard.*), which llama.cpp is known to compute since "
            f"{NOVEMBER_2026}; build 9222 {older}"
        )
    elif scales:
        yield f"llama.cpp is known to load scales of the KV cache since {NOVEMBER_2026}: {listing(scales, 2)}"
    if not drafting.isdisjoint(rotated):
        yield "the MTP layers are rotated, so llama.cpp loads the file only when it is to draft with them"


def refused_joins(source: WeightSource) -> list[str]:
    """The joined tensors that llama.cpp takes only in other architectures."""
    architecture = source.metadata.architecture
    refused = JOINED.keys() - {Role.ATTN_QKV, *optional_joins(architecture)}
    if architecture in _ALWAYS_JOINED_EXPERTS:
        refused.remove(Role.EXPERT_GATE_UP)
    found = _tensors_of(source, refused)
    if architecture in _WITHOUT_JOINED_QKV:
        with_attention = set(map(layer_of, _tensors_of(source, {Role.ATTN_OUTPUT})))
        found += [name for name in _tensors_of(source, {Role.ATTN_QKV}) if layer_of(name) in with_attention]
    return found


def strays(source: WeightSource) -> list[str]:
    """The tensors that no model of this architecture has."""
    architecture = _ARCHITECTURES.get(source.metadata.architecture)
    if architecture not in MODEL_TENSORS:
        return []
    stems = "|".join(
        TENSOR_NAMES[tensor].format(bid=r"\d+", xid=r"\d+") for tensor in MODEL_TENSORS[architecture]
    )
    known = re.compile(rf"({stems}|{_UNLISTED})(\.(weight|bias|scale|input_scale))?")
    return [name for name in source.tensors if not (known.fullmatch(name) or is_idle(name))]

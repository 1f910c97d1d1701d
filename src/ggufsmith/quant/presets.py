"""llama-quantize's presets, as tables. Tests hold them to its choice for every tensor."""

from dataclasses import replace

from gguf import LlamaFileType

from ggufsmith.base.errors import OptionError, nearest
from ggufsmith.formats import blocks as t
from ggufsmith.formats.blocks import BlockType
from ggufsmith.quant.policy import Category, Facts, Preset, TypeRule, When

HEAD = Category.HEAD
EMBEDDING = Category.EMBEDDING
Q = Category.QUERIES
K = Category.KEYS
V = Category.VALUES
OUT = Category.ATTENTION_OUTPUT
GATE_OR_UP = Category.GATE_OR_UP
DOWN = Category.DOWN


def _is_early(f: Facts) -> bool:
    return f.index < f.count // 8


def _is_middle(f: Facts) -> bool:
    return f.count // 8 <= f.index < 7 * f.count // 8


def _is_70b(f: Facts) -> bool:
    grouped_llama = f.model.architecture == "llama" and f.model.query_ratio > 1 and f.model.experts != 8
    return f.model.layers == 80 and (grouped_llama or f.model.architecture in ("qwen2", "olmo", "deci"))


def _first(count: int) -> When:
    return When(f"first {count} layers", lambda f: f.index < count)


EARLY = When("first eighth of the layers", _is_early)
EARLIEST = When("first sixteenth of the layers", lambda f: f.index < f.count // 16)
EARLY_RANK = When("first eighth of the layers", lambda f: f.rank < f.model.layers // 8)
MIDDLE = When("middle layers", _is_middle)
FAVOURED = When(
    "outer or every third layer", lambda f: not _is_middle(f) or (f.index - f.count // 8) % 3 == 2
)
GQA = When("4 or more query heads share each", lambda f: f.model.query_ratio >= 4)
EXPERTS = When("4 or more experts", lambda f: f.model.experts >= 4)
EIGHT = When("8 experts", lambda f: f.model.experts == 8)
IMATRIX = When("an imatrix", lambda f: f.model.has_imatrix)
NO_IMATRIX = When("no imatrix", lambda f: not f.model.has_imatrix)
FALCON = When("Falcon", lambda f: f.model.architecture == "falcon")
LARGE = When("a 70B model", _is_70b)
EXPERT = When("experts", lambda f: f.layout.matrices > 1 and f.category in (GATE_OR_UP, DOWN))
NO_EXPERT = When("not an expert", lambda f: True)

PRESETS: dict[str, Preset] = {}
_FILE_TYPES = {"F32": 0, "Q2_0": 41, "NVFP4": 39}  # that the gguf package lacks, or names otherwise
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}


def _add(name: str, base: BlockType, *rules: TypeRule) -> None:
    file_type = _FILE_TYPES[name] if name in _FILE_TYPES else LlamaFileType[f"MOSTLY_{name}"]
    PRESETS[name] = Preset(name, int(file_type), base, rules)


def _head(base: BlockType, type: BlockType) -> tuple[TypeRule, ...]:
    misfit = When(f"width not a multiple of {base.size}", lambda f: f.layout.columns % base.size != 0)
    return TypeRule(HEAD, t.Q8_0, FALCON), TypeRule(HEAD, t.Q8_0, misfit), TypeRule(HEAD, type)


def _mix(
    name: str, base: BlockType, *rules: TypeRule, head: BlockType = t.Q6_K, eight_out: bool = False
) -> None:
    """A preset of about 2.5 bits and up. Beside eight experts attention is small, so it takes more bits."""
    eight = TypeRule(V, t.Q8_0, EIGHT), TypeRule(K, t.Q8_0, EIGHT)
    falcon = TypeRule(OUT, t.Q4_K if name == "Q3_K_L" else None, FALCON)
    out = TypeRule(OUT, t.Q5_K if eight_out else None, EIGHT)
    # In a 70B model, values that would take Q3_K or Q4_K take Q5_K.
    values = [rule for rule in rules if rule.category == V] + [TypeRule(V, base)]
    large = [
        TypeRule(V, t.Q5_K if rule.type in (t.Q3_K, t.Q4_K) else rule.type, LARGE & rule.when)
        for rule in values
    ]
    _add(name, base, *_head(base, head), *eight, falcon, out, *large, *rules)


def _tiny(name: str, base: BlockType, raised: BlockType, out: BlockType | None = None) -> None:
    """A preset under 3 bits, where a few tensors are `raised`."""
    _add(
        name,
        base,
        *_head(base, t.Q5_K),
        TypeRule(EMBEDDING, raised),
        TypeRule(V, t.Q4_K, GQA | EXPERTS),
        TypeRule(V, raised),
        TypeRule(K, t.Q4_K, EIGHT),
        TypeRule(DOWN, raised, EARLY_RANK),
        TypeRule(OUT, t.Q5_K, EIGHT),
        TypeRule(OUT, out),
    )


for _float in (t.F32, t.F16, t.BF16):
    _add(_float.name, _float)
_add("MXFP4_MOE", t.MXFP4, TypeRule(None, t.MXFP4, EXPERT), TypeRule(None, t.Q8_0, NO_EXPERT))
# llama-quantize has no such preset. Neither the head nor the embedding takes the scale that NVFP4 needs.
_add("NVFP4", t.NVFP4, *_head(t.NVFP4, t.Q6_K), TypeRule(EMBEDDING, t.Q4_K))

_mix("Q8_0", t.Q8_0, head=t.Q8_0)
_mix("Q5_1", t.Q5_1)
_mix("Q5_0", t.Q5_0, TypeRule(DOWN, t.Q5_1, EARLY & IMATRIX))
_mix("Q4_1", t.Q4_1)
_mix("Q4_0", t.Q4_0, TypeRule(DOWN, t.Q4_1, EARLY & IMATRIX))
_mix("Q1_0", t.Q1_0)
_mix("Q2_0", t.Q2_0, TypeRule(EMBEDDING, t.Q4_K))
_mix("TQ2_0", t.TQ2_0, TypeRule(EMBEDDING, t.Q4_K))
_mix("TQ1_0", t.TQ1_0, TypeRule(EMBEDDING, t.Q4_K))

_mix("Q6_K", t.Q6_K)
_mix("Q5_K_M", t.Q5_K, TypeRule(V, t.Q6_K, FAVOURED), TypeRule(DOWN, t.Q6_K, FAVOURED))
_mix("Q5_K_S", t.Q5_K)
_mix(
    "Q4_K_M",
    t.Q4_K,
    TypeRule(V, t.Q6_K, FAVOURED),
    TypeRule(DOWN, t.Q6_K, FALCON & EARLIEST),
    TypeRule(DOWN, t.Q5_K, FALCON & FAVOURED),
    TypeRule(DOWN, t.Q6_K, FAVOURED),
    eight_out=True,
)
_mix(
    "Q4_K_S",
    t.Q4_K,
    TypeRule(V, t.Q5_K, _first(4)),
    TypeRule(DOWN, None, FALCON),
    TypeRule(DOWN, t.Q5_K, EARLY),
    eight_out=True,
)
_mix(
    "Q3_K_L",
    t.Q3_K,
    TypeRule(V, t.Q5_K),
    TypeRule(DOWN, t.Q4_K, FALCON),
    TypeRule(DOWN, t.Q5_K),
    TypeRule(OUT, t.Q5_K),
)
_mix(
    "Q3_K_M",
    t.Q3_K,
    TypeRule(V, t.Q5_K, _first(2)),
    TypeRule(V, t.Q4_K),
    TypeRule(DOWN, t.Q5_K, EARLIEST),
    TypeRule(DOWN, t.Q4_K, FALCON & FAVOURED),
    TypeRule(DOWN, None, FALCON),
    TypeRule(DOWN, t.Q4_K),
    TypeRule(OUT, t.Q4_K),
    eight_out=True,
)
_mix("Q3_K_S", t.Q3_K, eight_out=True)
_mix(
    "Q2_K",
    t.Q2_K,
    TypeRule(V, t.Q4_K, GQA),
    TypeRule(V, t.Q3_K),
    TypeRule(DOWN, t.Q3_K),
    TypeRule(OUT, t.Q3_K),
    eight_out=True,
)
_mix("Q2_K_S", t.Q2_K, TypeRule(V, t.Q4_K, GQA), TypeRule(DOWN, t.Q4_K, EARLY))

for _base in (t.IQ4_NL, t.IQ4_XS):
    _mix(
        _base.name,
        _base,
        TypeRule(V, t.Q5_K, GQA),
        TypeRule(DOWN, t.Q5_K, EARLY & NO_IMATRIX),
        eight_out=True,
    )
_mix(
    "IQ3_M",
    t.IQ3_S,
    TypeRule(V, t.Q4_K),
    TypeRule(DOWN, t.Q4_K, EARLY),
    TypeRule(DOWN, t.Q4_K, EIGHT & FAVOURED),
    TypeRule(OUT, t.Q4_K),
    eight_out=True,
)
_mix("IQ3_S", t.IQ3_S, TypeRule(V, t.Q4_K, GQA), eight_out=True)
_mix(
    "IQ3_XS",
    t.IQ3_S,
    TypeRule(V, t.Q4_K, GQA),
    TypeRule(Q, t.IQ3_XXS),
    TypeRule(K, t.IQ3_XXS),
    TypeRule(GATE_OR_UP, t.IQ3_XXS, MIDDLE),
    eight_out=True,
)
_mix(
    "IQ3_XXS",
    t.IQ3_XXS,
    TypeRule(EMBEDDING, t.IQ3_S),
    TypeRule(V, t.Q4_K, GQA),
    TypeRule(V, t.IQ3_S, NO_IMATRIX),
    TypeRule(Q, t.IQ2_S),
    TypeRule(K, t.IQ2_S),
    TypeRule(DOWN, t.Q4_K, EARLY & NO_IMATRIX),
    TypeRule(DOWN, t.Q3_K, NO_IMATRIX),
    TypeRule(OUT, t.IQ3_S),
    head=t.Q5_K,
    eight_out=True,
)

_tiny("IQ2_M", t.IQ2_S, t.IQ3_S, out=t.IQ3_S)
_tiny("IQ2_S", t.IQ2_XS, t.IQ3_S, out=t.IQ3_S)
_tiny("IQ2_XS", t.IQ2_XS, t.Q2_K)
_tiny("IQ2_XXS", t.IQ2_XXS, t.Q2_K)
_tiny("IQ1_M", t.IQ1_M, t.Q2_K, out=t.IQ2_XXS)
_tiny("IQ1_S", t.IQ1_S, t.Q2_K, out=t.IQ2_XXS)

# The names that publishers use beside llama-quantize's. They keep the embeddings and the head in Q8_0.
_EIGHT_BIT_ENDS = TypeRule(HEAD, t.Q8_0), TypeRule(EMBEDDING, t.Q8_0)
_LARGER = {"Q2_K_L": "Q2_K", "Q3_K_XL": "Q3_K_L", "Q4_K_L": "Q4_K_M", "Q5_K_L": "Q5_K_M", "Q6_K_L": "Q6_K"}
NAMES = PRESETS | {
    name: replace(PRESETS[usual], name=name, rules=(*_EIGHT_BIT_ENDS, *PRESETS[usual].rules))
    for name, usual in _LARGER.items()
}
NAMES |= {
    f"Q{bits}_K_XL": replace(NAMES[f"Q{bits}_K_L"], name=f"Q{bits}_K_XL", measured=True) for bits in "2456"
}


def find_preset(name: str) -> Preset:
    key = name.strip().upper().replace("-", "_")
    preset = NAMES.get(_ALIASES.get(key, key))
    if preset is None:
        raise OptionError(f"there is no preset {name!r}", nearest(key, NAMES))
    return preset

"""What generation_config.json says of tokens: which end a reply, and which are never written."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.chat import turn_joints
from ggufsmith.tokenizer.special import ALWAYS_CONTROL
from ggufsmith.tokenizer.vocabulary import Vocabulary

_TURN_ENDS = "<|eot_id|>", "<|eot|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>"
_GLM_STOPS = {"eot": "<|user|>", "eom": "<|observation|>"}
# Of how a program samples. A GGUF has no key for them.
_UNSTATED = (
    *("begin_suppress_tokens", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id"),
    *("no_repeat_ngram_size", "min_new_tokens", "stop_strings"),
)


def listed_ids(value: Any, count: int) -> list[int]:
    return [
        id for id in (value if isinstance(value, list) else [value]) if type(id) is int and 0 <= id < count
    ]


def _turn_end(vocabulary: Vocabulary, stops: list[int]) -> int:
    """The one that the template puts after a reply or, without that, one that is named so."""
    after = "".join(turn_joints(vocabulary)[2:3])
    printed = [stop for stop in stops if vocabulary.tokens[stop] in after]
    if printed:
        return min(printed, key=lambda stop: after.index(vocabulary.tokens[stop]))
    return next((stop for stop in stops if vocabulary.tokens[stop] in _TURN_ENDS), stops[-1])


def _stop_ids(vocabulary: Vocabulary, stops: list[int]) -> dict[str, int]:
    """The stop tokens for a file's two keys besides EOS.

    Tokens that llama.cpp does not know by name come first.
    """
    eos = vocabulary.special_ids.get("eos")
    others = [stop for stop in dict.fromkeys(stops) if stop != eos]
    if not others:
        return {}
    end = _turn_end(vocabulary, others if eos is None else [eos, *others])
    rest = sorted(
        (s for s in reversed(others) if s != end), key=lambda s: vocabulary.tokens[s] in ALWAYS_CONTROL
    )
    needs_both = end == eos and sum(vocabulary.tokens[stop] not in ALWAYS_CONTROL for stop in rest) > 1
    return dict(zip(("eot", "eom"), rest if needs_both else [end, *rest], strict=False))


def with_generation_settings(
    vocabulary: Vocabulary, config: Mapping[str, Any], generation: Mapping[str, Any]
) -> tuple[Vocabulary, list[Difference]]:
    tokens = vocabulary.tokens
    count = len(vocabulary.tokens)
    stops = listed_ids(generation.get("eos_token_id"), count) or listed_ids(config.get("eos_token_id"), count)
    ids = {**vocabulary.special_ids, **_stop_ids(vocabulary, stops)}
    if str(config.get("model_type")).startswith("glm4"):
        ids |= {name: tokens.index(token) for name, token in _GLM_STOPS.items() if token in tokens}
    words = generation.get("bad_words_ids") or []
    banned = listed_ids(
        [*(generation.get("suppress_tokens") or ()), *(w[0] for w in words if len(w) == 1)], count
    )
    unstated = [key for key in _UNSTATED if generation.get(key)]
    if any(len(word) > 1 for word in words):
        unstated.append("bad_words_ids")
    texts = {key: f"llama.cpp does not apply the generation setting {key}." for key in unstated}
    placed = {ids.get(name) for name in ("eos", "eot", "eom")}
    if lost := [tokens[stop] for stop in stops if stop not in placed and tokens[stop] not in ALWAYS_CONTROL]:
        texts["eos_token_id"] = f"llama.cpp does not end a reply at {', '.join(lost)}."
    differences = [Difference(name, text, tolerated=True) for name, text in texts.items()]
    return replace(vocabulary, special_ids=ids, suppressed=sorted(set(banned))), differences

"""What can be wrong with a reply whatever it says: it loops, runs on, or breaks its format."""

from dataclasses import dataclass

from ggufsmith.evaluate.meaning import JsonValue, meaning, without_reasoning

_NGRAM = 6  # tokens
_SHORTEST_LOOP = 32  # tokens in the reply
_REPEATED_SHARE = 0.75  # of the tokens in the second half of a reply that loops


@dataclass(frozen=True)
class Reply:
    """A model's greedy completion, which is `cut_short` if it reached its limit of tokens.

    `log_prob` is its likelihood under the model that wrote it.
    """

    ids: list[int]
    text: str
    cut_short: bool
    log_prob: float


def find_repeats(ids: list[int]) -> list[bool]:
    """For each token, whether it ends an n-gram that came earlier in the reply."""
    seen = set()
    repeats = []
    for stop in range(1, len(ids) + 1):
        ngram = tuple(ids[max(0, stop - _NGRAM) : stop])
        repeats.append(ngram in seen)
        seen.add(ngram)
    return repeats


def _loops(ids: list[int]) -> bool:
    second_half = find_repeats(ids)[len(ids) // 2 :]
    return len(ids) >= _SHORTEST_LOOP and sum(second_half) >= _REPEATED_SHARE * len(second_half)


def _runs_on(reply: Reply, other: Reply) -> bool:
    """Whether a reply has not ended in twice the tokens that the other model needed."""
    return reply.cut_short and not other.cut_short and len(reply.ids) >= 2 * len(other.ids)


def _format_fault(reply: str, standard: str) -> str | None:
    """How a finished reply fails to have the form of the `standard` one."""
    answer = without_reasoning(reply)
    found = meaning(reply)
    wanted = meaning(standard)
    if wanted and not answer:
        return "is empty"
    if isinstance(wanted, list) and not isinstance(found, list):
        return "calls no tool"
    if isinstance(wanted, JsonValue) and isinstance(found, str):
        return "is not valid JSON"
    if isinstance(wanted, JsonValue) and isinstance(found, JsonValue) and found.is_fenced > wanted.is_fenced:
        return "puts its JSON in a code block"
    if "<think>" in answer:
        return "leaves its reasoning open"
    if answer.count("```") % 2:
        return "leaves a code block open"
    if "\N{REPLACEMENT CHARACTER}" in answer:
        return "has broken characters"
    return None


def find_faults(reply: Reply, standard: str, other: Reply | None) -> tuple[str, ...]:
    """A reply's faults, in words.

    `standard` shows the format that is wanted, and `other` is the other model's reply. A reply that was cut
    short is not judged by its format, since the cut may have broken that.
    """
    faults = []
    if _loops(reply.ids):
        faults.append("loops")
    elif other and _runs_on(reply, other):
        faults.append("runs on")
    if not reply.cut_short and (fault := _format_fault(reply.text, standard)):
        faults.append(fault)
    return tuple(faults)

"""Compares a model's replies with those that some chats expect, and with the original's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np

from ggufsmith.base.progress import log
from ggufsmith.data.questions import Question
from ggufsmith.evaluate.faults import Reply, find_faults
from ggufsmith.evaluate.replies import Asked
from ggufsmith.evaluate.reply_results import ChangedReply, Replies
from ggufsmith.evaluate.score import mean_and_error
from ggufsmith.evaluate.scorers import Scorer
from ggufsmith.evaluate.verdicts import BETTER, SIGNIFICANCE, WORSE, Assessment, judge, sign_test
from ggufsmith.runtime.generating.prefixes import as_ids, shared_prefix
from ggufsmith.tokenizer.chat import Chat

_WRITING = "Writing the file's replies"
_NOTABLE_MEAN_SHIFT = 0.05  # nats per token


@dataclass(frozen=True)
class _Pair:
    """The file's reply to the question of that `index`, which differs from the original's."""

    index: int
    chat: Chat
    expected: str | None
    reply: Reply
    original: Reply
    is_right: bool
    original_is_right: bool


def _are_right(
    scorer: Scorer, chats: Sequence[Chat], replies: Sequence[Reply | None], expected: Sequence[str | None]
) -> list[bool]:
    """A reply that was not written has departed from the expected one, and so is not right."""
    return [
        reply is not None and wanted is not None and scorer.is_right(reply.text, wanted, chat)
        for chat, reply, wanted in zip(chats, replies, expected, strict=True)
    ]


def _changed_reply(chat: Chat, expected: str | None, reply: Reply, faults: tuple[str, ...]) -> ChangedReply:
    prompt = chat.prompt.messages[-1]["content"]
    return ChangedReply(chat.place, prompt, expected, reply.text, faults=faults, cut_short=reply.cut_short)


def _judged(pair: _Pair, log_prob: float, *, only_scorer: bool) -> tuple[int, ChangedReply]:
    """A changed reply, with the severity of its verdict. `log_prob` is its likelihood under the original."""
    standard = pair.original.text if pair.expected is None else pair.expected
    has_right_answer = only_scorer or pair.expected is not None
    ours = Assessment(
        pair.is_right if has_right_answer else None,
        find_faults(pair.reply, standard, pair.original),
        log_prob,
    )
    theirs = Assessment(
        pair.original_is_right if has_right_answer else None,
        find_faults(pair.original, standard, pair.reply),
        pair.original.log_prob,
    )
    verdict = judge(ours, theirs, only_scorer=only_scorer)
    changed = replace(
        _changed_reply(pair.chat, pair.expected, pair.reply, ours.faults),
        reference_reply=pair.original.text,
        reference_cut_short=pair.original.cut_short,
        verdict=verdict.name,
        reason=verdict.reason,
        likelihood_shift=ours.log_prob - theirs.log_prob,
        shared_tokens=shared_prefix(as_ids(pair.reply.ids), as_ids(pair.original.ids)),
    )
    return verdict.severity, changed


def _worst_first(pairs: Sequence[_Pair], original: Asked, *, only_scorer: bool) -> tuple[ChangedReply, ...]:
    log_probs = original.rate([(pair.index, pair.reply) for pair in pairs])
    judged = [
        _judged(pair, log_prob, only_scorer=only_scorer)
        for pair, log_prob in zip(pairs, log_probs, strict=True)
    ]
    judged.sort(key=lambda each: (-each[0], each[1].likelihood_shift))
    return tuple(changed for _, changed in judged)


def _likelihood_p_value(shifts: Sequence[float], replies: int) -> float | None:
    """The sign test of the changed replies' likelihood shifts, or None if they add up to no notable loss.

    A greedy completion is likelier than most of its neighbours, so with enough replies any change would be
    significant.
    """
    lower = sum(shift < 0 for shift in shifts)
    higher = len(shifts) - lower
    if sum(shifts) / replies > -_NOTABLE_MEAN_SHIFT or lower <= higher:
        return None
    return sign_test(lower, higher)


def _with_verdicts(counts: Replies, changed: tuple[ChangedReply, ...], *, by_likelihood: bool) -> Replies:
    worse = sum(reply.verdict == WORSE for reply in changed)
    better = sum(reply.verdict == BETTER for reply in changed)
    identical = counts.replies - len(changed)
    shifts = [reply.likelihood_shift or 0.0 for reply in changed]
    shift, shift_error = mean_and_error(np.array(shifts + [0.0] * identical))
    p_value = sign_test(worse, better)
    likelihood_p_value = _likelihood_p_value(shifts, counts.replies) if by_likelihood else None
    return replace(
        counts,
        identical=identical,
        changed=changed,
        worse=worse,
        better=better,
        different=len(changed) - worse - better,
        p_value=p_value,
        likelihood_p_value=likelihood_p_value,
        beyond_chance=any(each is not None and each < SIGNIFICANCE for each in (p_value, likelihood_p_value)),
        likelihood_shift=shift,
        likelihood_shift_error=shift_error,
        shared_tokens=median_low(reply.shared_tokens or 0 for reply in changed) if changed else None,
    )


def _count_cut_short(replies: Sequence[Reply | None]) -> int:
    return sum(reply.cut_short for reply in replies if reply)


def check_expected(chats: Sequence[Chat], questions: Sequence[Question], scorer: Scorer | None) -> None:
    """Refuses chats that the scorer cannot judge, before any model is run."""
    for chat, question in zip(chats, questions, strict=True):
        if scorer and question.expected is not None:
            scorer.check_expected(question.expected, chat.place)


def compare_with_expected(chats: Sequence[Chat], copy: Asked, given: Scorer | None) -> Replies:
    """Counts the replies that are as expected, and lists the others."""
    expected = [question.expected for question in copy.questions]
    replies = copy.read(copy.write(_WRITING))
    right = _are_right(given or Scorer(), chats, replies, expected)
    wrong = tuple(
        _changed_reply(chat, wanted, reply, find_faults(reply, wanted or "", None))
        for chat, wanted, reply, is_right in zip(chats, expected, replies, right, strict=True)
        if reply and not is_right
    )
    return Replies(len(chats), sum(right), changed=wrong, cut_short=_count_cut_short(replies))


def compare_with_original(
    chats: Sequence[Chat], copy: Asked, original: Asked, given: Scorer | None
) -> Replies:
    """Counts both models' replies that are as expected, and judges each reply that has changed.

    A `given` scorer decides which reply is better. Without one, faults and likelihood count too.
    """
    scorer = given or Scorer()
    written = original.write_cached("Writing the original's replies")
    theirs = original.read(written)
    ours = copy.read(copy.write(_WRITING, likely=written))

    prompts_alone = not chats[0].ends_in_a_reply
    expected = [question.expected for question in copy.questions]
    their_expected = [question.expected for question in original.questions]
    if prompts_alone:
        their_expected = [reply.text if reply else None for reply in theirs]
    right = _are_right(scorer, chats, ours, their_expected if prompts_alone else expected)
    their_right = _are_right(scorer, chats, theirs, their_expected)
    counts = Replies(len(chats), sum(right), sum(their_right), prompts_alone=prompts_alone or None)

    pairs = []
    only_one_written = 0
    for index, (reply, other) in enumerate(zip(ours, theirs, strict=True)):
        if not (reply or other):
            log.info("not all replies were written, so only `ggufsmith evaluate` can tell which changed")
            return counts
        if not (reply and other):
            only_one_written += 1
        elif scorer.extract(reply.text) != scorer.extract(other.text) or right[index] != their_right[index]:
            pairs.append(
                _Pair(index, chats[index], expected[index], reply, other, right[index], their_right[index])
            )
    if only_one_written:
        return replace(counts, identical=len(chats) - len(pairs) - only_one_written)
    by_scorer = given is not None and any(right + their_right)
    if given and not by_scorer:
        log.warning("the scorer finds no reply of either model right, so the replies are judged without it")
    changed = _worst_first(pairs, original, only_scorer=by_scorer)
    is_open_ended = prompts_alone or 2 * sum(their_right) < len(chats)
    counts = replace(counts, cut_short=_count_cut_short(ours))
    return _with_verdicts(counts, changed, by_likelihood=is_open_ended and not by_scorer)

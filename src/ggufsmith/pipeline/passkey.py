"""The `passkey` command."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import flags_of, refuse_unused, take, taking
from ggufsmith.base.progress import progress
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import RUN_OPTIONS, open_with_reference
from ggufsmith.tokenizer.encoder import Tokenizer

LENGTHS = 1024, 4096
DEPTHS = 0.1, 0.5, 0.9
GROUP_WIDTH = 512


@dataclass(frozen=True)
class PasskeyTrial:
    """`found` is whether the first number in `reply` is the key."""

    length: int
    depth: float
    key: int
    reply: str
    found: bool
    reference_found: bool | None = None


@dataclass(frozen=True, repr=False)
class Retrieval(Result):
    """`found` is the share of the trials in which the key was."""

    trials: tuple[PasskeyTrial, ...]
    found: float
    reference_found: float | None = None

    _main_fields = ("found", "reference_found", "trials")

    def _sections(self) -> Sections:
        answers = {True: "yes", False: "no", None: ""}
        is_compared = self.reference_found is not None
        rows = [
            [
                str(trial.length),
                f"{trial.depth:g}",
                str(trial.key),
                answers[trial.found],
                answers[trial.reference_found],
                trial.reply[:40],
            ]
            for trial in self.trials
        ]
        yield Table(rows, ["length", "depth", "key", "found", "reference" if is_compared else "", "reply"])
        reference = f" (reference {self.reference_found:.0%})" if is_compared else ""
        yield f"found {self.found:.0%}{reference}"


def _gives(reply: str, key: int) -> bool:
    return re.findall(r"\d+", reply)[:1] == [str(key)]


@taking_objects()
@taking(RUN_OPTIONS)
def measure_passkey(
    model: StrPath,
    *,
    reference: StrPath | None = None,
    lengths: Sequence[int] = (),
    depths: Sequence[float] = (),
    chat: bool = False,
    group_size: int = 1,
    group_width: int = GROUP_WIDTH,
    cache_type: str = "f16",
    seed: int = 0,
    **given: Any,
) -> Retrieval:
    """Hides a key at each of `depths`, from 0 to 1, in a text of each of `lengths`, and asks for it."""
    resources = take(Resources, given)
    require_at_least(1, group_size=group_size, group_width=group_width, length=min(lengths, default=1))
    require_at_least(0, seed=seed)
    if group_width % group_size:
        raise OptionError(
            f"--group-width {group_width} is no multiple of --group-size {group_size}", "Change one."
        )
    if wrong := [depth for depth in depths if not 0 <= depth <= 1]:
        raise OptionError(f"--depth is {wrong[0]}, but must be from 0 to 1", "For the middle, give 0.5.")
    if group_size == 1:
        unused = flags_of(group_width=group_width != GROUP_WIDTH)
        refuse_unused(unused, "self-extend is off", "Give --group-size")
    source, original = open_with_reference(model, reference, given, same_tokens=False)

    from ggufsmith.evaluate.passkey import Grouping, hiding, reply
    from ggufsmith.runtime.backend import open_backend
    from ggufsmith.runtime.decoder import Decoder, what_fits
    from ggufsmith.runtime.model import Model

    with open_backend(resources) as backend:
        tested = backend.model(source, cache_type)
        lengths = lengths or sorted({min(length, tested.settings.context) for length in LENGTHS})
        if group_size == 1:
            tested.warn_of_length(max(lengths))
        plan = [(length, depth) for length in lengths for depth in depths or DEPTHS]
        keys = np.random.default_rng(seed).integers(10_000, 100_000, len(plan)).tolist()

        def replies(runner: Model, title: str) -> list[str]:
            tokenizer = Tokenizer(runner.source.metadata)
            runner.require_length(max(lengths))
            prompts = [
                hiding(tokenizer, key, *place, chat=chat) for key, place in zip(keys, plan, strict=True)
            ]
            decoder = Decoder(runner, what_fits(runner, max(lengths))[1])
            with progress(title, sum(map(len, prompts))) as advance:
                return [
                    reply(decoder, tokenizer, prompt, length, Grouping(group_size, group_width), advance)
                    for prompt, (length, _) in zip(prompts, plan, strict=True)
                ]

        ours = replies(tested, "Asking the model for the key")
        theirs = (
            replies(backend.model(original.as_original()), "Asking the original for the key")
            if original
            else []
        )
    found = list(map(_gives, ours, keys))
    expected = list(map(_gives, theirs, keys))
    trials = tuple(
        PasskeyTrial(*plan[i], key, ours[i], found[i], expected[i] if original else None)
        for i, key in enumerate(keys)
    )
    return Retrieval(trials, fmean(found), fmean(expected) if original else None)

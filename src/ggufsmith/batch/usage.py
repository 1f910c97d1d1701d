"""What a card tells of running a model, whatever its file."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.fitting import Fit
from ggufsmith.tokenizer.chat import Chat, render_chat
from ggufsmith.tokenizer.vocabulary import Vocabulary

_GIB = 0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024


@dataclass(frozen=True)
class Usage:
    """`room` is the size of the largest file that fits each usual amount of memory, in GiB, with `context`
    tokens. It is empty for a family that we lack."""

    prompt_format: str | None
    context: int
    room: dict[float, int]


def _prompt_format(source: WeightSource) -> str | None:
    """A folder holds no date."""
    messages = [{"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"}]
    for start in (0, 1):
        with suppress(GgufsmithError):
            vocabulary = Vocabulary.from_metadata(source.metadata)
            undated = {
                name: re.sub(r"strftime_now\([^)]*\)", '"{date}"', template)
                for name, template in vocabulary.templates.items()
            }
            return render_chat(
                replace(vocabulary, templates=undated), Chat(messages[start:]), prompt_reply=True
            )
    return None


def usage_of(source: WeightSource, projector: int) -> Usage:
    """`projector` is the size of one."""
    try:
        fit = replace(Fit.of(source, 0), projector=projector)
    except GgufsmithError:
        return Usage(_prompt_format(source), 0, {})
    room = {gib: replace(fit, memory=round(gib * 2**30)).room for gib in _GIB}
    return Usage(_prompt_format(source), fit.context, room)

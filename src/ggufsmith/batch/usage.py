"""What a card tells of running a model, whatever its file."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.projector import Projector
from ggufsmith.quant.fitting import Fit
from ggufsmith.tokenizer.chat import Chat, render_chat
from ggufsmith.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Usage:
    """How a model is run. `overhead` is the memory that `context` tokens take when llama-server has the
    `server_options`. Only the prompt's format is known for a family that we lack."""

    prompt_format: str | None
    context: int = 0
    overhead: int = 0
    server_options: tuple[str, ...] = ()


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


def usage_of(source: WeightSource, projector: Projector | None) -> Usage:
    try:
        fit = replace(Fit.of(source, [0]), projector=projector.layout.size if projector else 0)
    except GgufsmithError:
        return Usage(_prompt_format(source))
    return Usage(_prompt_format(source), fit.context, fit.overhead, tuple(fit.server_options))

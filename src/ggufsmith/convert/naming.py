"""The name that a converted model carries."""

import os
import re
from pathlib import Path, PurePosixPath

from ggufsmith.convert.card import CARD, card_texts, front_matter
from ggufsmith.convert.hub import HubModel, fetch, hub_commit

_TRAINING_STEP = re.compile(r"checkpoint[-_]\d+|global_step_?\d+|(last|final|best)[-_]checkpoint|final")
# What trainers and their examples call any run's folder.
_ANY_RUN = re.compile(
    r"((lora|sft|tmp|trainer|training)[-_])?(out(put)?s?|results?|runs?|saves|checkpoints?|models?|trainer)"
    r"([-_]dir)?|adapters?|",
    re.IGNORECASE,
)


def hub_name(model: HubModel) -> str:
    """The repository's name, and then the subfolder's."""
    return "-".join([model.id.rpartition("/")[2], *PurePosixPath(model.subfolder).parts])


def _folder_name(folder: Path) -> str | None:
    """The name of a folder, or of the run that a trainer's checkpoint-N is in. None if it tells nothing."""
    if hub := hub_commit(folder / CARD):
        return hub[0].rpartition("/")[2]
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link keeps its own name)
    if _TRAINING_STEP.fullmatch(folder.name):
        folder = folder.parent
    if _ANY_RUN.fullmatch(folder.name):
        return None
    return os.fsencode(folder.name).decode(errors="replace")


def checkpoint_name(place: Path | HubModel, base: Path | HubModel | None, model_type: str) -> str:
    """The name of a checkpoint, or of an adapter with its `base`. Where the card and the folder give none, it
    is named for a base on the Hub, or else for its kind of model: a local base's name may be private."""
    if isinstance(place, HubModel):
        return hub_name(place)
    stated = card_texts(front_matter(fetch(place) / CARD).get("model_name"))
    if stated and not _ANY_RUN.fullmatch(stated[0]):  # TRL's cards repeat the folder's name
        return stated[0]
    origin = hub_name(base) if isinstance(base, HubModel) else model_type
    return _folder_name(place) or f"{origin}-finetune"

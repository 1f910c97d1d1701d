"""Finds the towers of a config or of a projector's file."""

from collections.abc import Iterator, Mapping

from ggufsmith.arch.config import Config
from ggufsmith.arch.projectors import audio, kimi, lfm, muse, qwen2, vision
from ggufsmith.arch.projectors.steps import TowerSlot
from ggufsmith.arch.projectors.tower import Tower
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import Difference
from ggufsmith.formats.source import WeightSource

_VISION_TOWERS = (*vision.TOWERS, *qwen2.TOWERS, *lfm.TOWERS, muse.MUSE_GLIMMER, kimi.KIMI_K25)
TOWERS = (*_VISION_TOWERS, *audio.TOWERS)
_INPUTS = {"vision": "images", "audio": "audio"}


def towers_of_config(whole: Config) -> list[Tower]:
    model_type = whole.values.get("model_type")
    return [t for t in TOWERS if model_type in t.model_types and whole.has(f"{t.modality}_config")]


def lost_senses(whole: Config, converted: list[Tower], causes: Mapping[str, str]) -> Iterator[Difference]:
    """A difference for each tower of the model that is not converted. `causes` are by modality."""
    known = {tower.modality for tower in towers_of_config(whole)}
    for modality, inputs in _INPUTS.items():
        key = f"{modality}_config"
        if whole.has(key) and all(tower.modality != modality for tower in converted):
            kind = whole.values.get("model_type")
            cause = "is left out" if modality in known else f"is of a kind that ggufsmith lacks, {kind}'s"
            text = f"The {modality} projector {causes.get(modality, cause)}, so the file takes no {inputs}."
            yield Difference(key, text, tolerated=True)


def is_projector(source: WeightSource) -> bool:
    return source.metadata.find("general.architecture", str) == "clip"


def kinds_of(metadata: Metadata) -> dict[str, str]:
    """The kinds of a projector's towers, by modality."""
    return {
        modality: metadata.find("clip.projector_type", str)
        or metadata.read(f"clip.{modality}.projector_type", str)
        for modality in _INPUTS
        if metadata.find(f"clip.has_{modality}_encoder", bool)
    }


def multiplied_slots(projector: WeightSource) -> list[TowerSlot]:
    """The matrices of a projector's towers, which alone may have another type than float32."""
    towers = {tower.kind: tower for tower in TOWERS}
    own = [towers[kind] for kind in kinds_of(projector.metadata).values()]
    return [slot for tower in own for slot in tower.slots(tower.check(projector)) if slot.multiplied]


def vision_tower(projector: WeightSource) -> Tower:
    kind = kinds_of(projector.metadata).get("vision")
    if not kind:
        raise InputError(f"{projector.label} is no projector for images", "Give the model's mmproj file.")
    for tower in _VISION_TOWERS:
        if tower.kind == kind:
            return tower
    raise UnsupportedError(
        f"ggufsmith cannot run a projector of the kind {kind!r}",
        f"It runs {', '.join(dict.fromkeys(tower.kind for tower in _VISION_TOWERS))}.",
    )

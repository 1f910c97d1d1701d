"""A multimodal checkpoint's towers, as the tensors and keys of llama.cpp's projector file."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.parts.attention import CAUSAL_WIDTHS
from ggufsmith.arch.projectors.registry import lost_senses, towers_of_config
from ggufsmith.arch.projectors.steps import BOUNDS, RowBreaks, TowerSettings
from ggufsmith.arch.projectors.tower import Tower
from ggufsmith.arch.transforms import Mapped, Request, Shape, Source
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.base.inputs import read_json
from ggufsmith.base.progress import log
from ggufsmith.convert.stored import MISMATCH, CheckpointTensor
from ggufsmith.convert.tensor_names import top_module
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import Difference, Original
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.kernels.codec import decode

PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"

_LAYER = re.compile(r"(?:(?<=\.blk\.)|(?<=\.deepstack\.))\d+")
_ROW_BREAK = "[IMG_BREAK]"


def _read_processor(folders: Sequence[Path], label: str) -> Config:
    """The settings for images, from the first folder that has any."""
    for whole, own in ((folder / PROCESSOR_FILES[0], folder / PROCESSOR_FILES[1]) for folder in folders):
        if whole.exists() and (values := Config(str(whole), read_json(whole)).section("image_processor")):
            return Config(str(whole), values)
        if own.exists():
            processor = Config(str(own), read_json(own))
            return processor.plus(processor.section("media_proc_cfg"))  # where Kimi has its settings
    raise InputError(
        f"{label} has no {PROCESSOR_FILES[1]}, which says how its images are prepared",
        "Copy it from the model that this one was trained from.",
    )


class _Mapper:
    """Takes each tensor that a tower calls for, and refuses a checkpoint that has more."""

    def __init__(
        self, tower: Tower, config: Config, stored: Mapping[str, CheckpointTensor], label: str
    ) -> None:
        self._tower = tower
        self._config = config
        self._stored = stored
        self._label = label
        own = (name for name in stored if name.partition(".")[0] in tower.modules)
        self._unused = {n for n in own if not re.match(rf"{tower.dropped}|.*(position_ids|inv_freq)$", n)}

    def _take(self, name: str, shape: Shape) -> LazyTensor:
        if name not in self._stored:
            raise InputError(f"{self._label} lacks the tensor {name}, which its config calls for", MISMATCH)
        stored = replace(self._stored[name], shape=self._stored[name].shape or (1,))
        tensor = stored.shaped(name, shape, self._config.label)
        self._unused.discard(name)
        return tensor

    def _tensor(self, slot: str, name: str, shape: Shape) -> LazyTensor:
        rules = self._tower.tensors
        layer = _LAYER.search(slot)
        end = name.rpartition(".")[2]
        rule = rules.get(_LAYER.sub("{}", name)) or rules[_LAYER.sub("{}", slot)]
        prefix = self._tower.layer.format(layer[0]) if layer else ""
        suffix = "bias" if end == "bias" else "weight"
        request = Request(prefix, suffix, shape, self._config, self._stored.__contains__, self._take, decode)
        if end in BOUNDS:  # one that was never set is infinite
            module = rule.first_name(request).removesuffix(".linear.weight")
            rule = Mapped(Source(f"{module}.{end}", bare=True, outside=True), np.nan_to_num)
        return rule.build(request)

    def tensors(self, s: TowerSettings) -> dict[str, LazyTensor]:
        tensors = {
            name: self._tensor(slot.name, name, shape)
            for slot in self._tower.slots(s)
            for name, shape in slot.tensors(s)
        }
        if self._unused:
            unused = listing(sorted(self._unused))
            raise InputError(f"{self._label} has tensors that its config does not use: {unused}", MISMATCH)
        return tensors


def _image_attention(towers: Sequence[Tower], text: Config) -> Iterator[Difference]:
    """The ways in which llama.cpp's attention among an image's tokens differs from the original's.

    In Gemma 4, llama.cpp lets an image's tokens see each other in the sliding layers alone, and tells by the
    model's width whether they do at all.
    """
    kinds = {tower.kind for tower in towers}
    whole = bool(text.values.get("use_bidirectional_attention"))
    wanted = [whole, whole and "gemma4uv" in kinds]  # in sliding layers, and in the others
    if kinds & {"gemma4v", "gemma4uv"} and wanted != [text.count("hidden_size") not in CAUSAL_WIDTHS, False]:
        cause = "llama.cpp lets an image's tokens see each other in other layers than the original does."
        yield Difference(
            "use_bidirectional_attention", cause, tolerated=True, settings={"whole_images": wanted}
        )


def _row_break(label: str, tokens: Sequence[str], text: Config) -> dict[str, int]:
    if _ROW_BREAK not in tokens:
        raise InputError(f"the tokenizer of {label} lacks {_ROW_BREAK}", "Restore the model's own.")
    return {"break_id": tokens.index(_ROW_BREAK), "text_rows": text.count("vocab_size")}


@dataclass(frozen=True)
class Multimodal:
    """What a checkpoint's projector is made from. An adapter's folder comes before its base's. `names` are
    those of all the checkpoint's tensors, and `stored` gives the tensors by their short names."""

    label: str
    folders: Sequence[Path]
    whole: Config
    text: Config
    tokens: Sequence[str]
    names: Collection[str]
    stored: Callable[[], Mapping[str, CheckpointTensor]]

    def convertible_towers(self, *, wanted: bool) -> tuple[list[Tower], list[Difference]]:
        """The config's towers that can be converted, and a difference for each of the others. A tower is
        optional, so one that is absent or faulty does not block the text model."""
        modules = set(map(top_module, self.names))
        towers: list[Tower] = []
        causes: dict[str, str] = {}
        for tower in towers_of_config(self.whole) if wanted else ():
            if modules.isdisjoint(tower.modules):
                causes[tower.modality] = "has no weights in the checkpoint"
                continue
            try:
                self.projector([tower])
            except (InputError, UnsupportedError) as error:
                log.warning(
                    f"the {tower.modality} projector is left out, since {error.message}. {error.hint}"
                )
                causes[tower.modality] = "could not be converted"
            else:
                towers.append(tower)
        return towers, [*lost_senses(self.whole, towers, causes), *_image_attention(towers, self.text)]

    def projector(self, towers: Sequence[Tower]) -> WeightSource:
        """The projector with these towers. No weight is read."""
        metadata = Metadata()
        tensors: dict[str, LazyTensor] = {}
        differences: list[Difference] = []
        exact = {"exact_merger": True}
        metadata.put("general.architecture", "clip")
        metadata.put("general.type", "mmproj")
        for tower in towers:
            is_vision = tower.modality == "vision"
            processor = _read_processor(self.folders, self.label) if is_vision else Config("", {})
            config = tower.read_config(self.whole, self.text)
            if isinstance(tower.steps[-1], RowBreaks):
                config = config.plus(_row_break(self.label, self.tokens, self.text))
            s = tower.settings(metadata, lambda name, flag, config=config: config.flag(flag), {})  # type: ignore[misc]
            metadata.put(s.name("projector_type" if towers[1:] else ".projector_type"), tower.kind)
            for key, value in tower.keys(config, processor).items():
                metadata.put(s.name(key), value)
            tensors |= _Mapper(tower, config, self.stored(), self.label).tensors(s)
            differences += tower.sizing.differences(processor) if is_vision else ()
            differences += tower.differences
            exact |= tower.exact
            exact |= {"exact_blocks": True} if config.values.get("hidden_act") == "gelu" else {}
        metadata |= Original(differences, lambda text: []).to_metadata()
        return WeightSource(f"the projector of {self.label}", metadata, tensors, (), dict, exact=exact)

"""A multimodal checkpoint's towers, as the tensors and keys of llama.cpp's projector file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.parts.attention import CAUSAL_WIDTHS
from ggufsmith.arch.projectors.steps import BOUNDS, RowBreaks, TowerSettings
from ggufsmith.arch.projectors.tower import Tower
from ggufsmith.arch.transforms import Mapped, Request, Shape, Source
from ggufsmith.base.errors import InputError, listing
from ggufsmith.base.inputs import read_json
from ggufsmith.convert.stored import MISMATCH, Stored
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import Difference, Original
from ggufsmith.formats.source import Tensor, WeightSource
from ggufsmith.kernels.codec import decode

PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"

_LAYER = re.compile(r"(?:(?<=\.blk\.)|(?<=\.deepstack\.))\d+")
_ROW_BREAK = "[IMG_BREAK]"


def read_processor(folders: Sequence[Path], label: str) -> Config:
    """The settings for pictures, from the first folder that has any."""
    for whole, own in ((folder / PROCESSOR_FILES[0], folder / PROCESSOR_FILES[1]) for folder in folders):
        if whole.exists() and (values := Config(str(whole), read_json(whole)).section("image_processor")):
            return Config(str(whole), values)
        if own.exists():
            return Config(str(own), read_json(own))
    raise InputError(
        f"{label} has no {PROCESSOR_FILES[1]}, which says how its pictures are prepared",
        "Copy it from the model that this one was trained from.",
    )


class _Mapper:
    """Takes each tensor that a tower calls for, and refuses a checkpoint that has more."""

    def __init__(self, tower: Tower, config: Config, stored: Mapping[str, Stored], label: str) -> None:
        self._tower, self._config, self._stored, self._label = tower, config, stored, label
        own = (name for name in stored if name.partition(".")[0] in tower.modules)
        self._unused = {n for n in own if not re.match(rf"{tower.dropped}|.*(position_ids|inv_freq)$", n)}

    def _take(self, name: str, shape: Shape) -> Tensor:
        if name not in self._stored:
            raise InputError(f"{self._label} lacks the tensor {name}, which its config calls for", MISMATCH)
        stored = replace(self._stored[name], shape=self._stored[name].shape or (1,))
        tensor = stored.shaped(name, shape, self._config.label)
        self._unused.discard(name)
        return tensor

    def _tensor(self, slot: str, name: str, shape: Shape) -> Tensor:
        rules, layer, end = self._tower.tensors, _LAYER.search(slot), name.rpartition(".")[2]
        rule = rules.get(_LAYER.sub("{}", name)) or rules[_LAYER.sub("{}", slot)]
        prefix, suffix = (
            self._tower.layer.format(layer[0]) if layer else "",
            "bias" if end == "bias" else "weight",
        )
        request = Request(prefix, suffix, shape, self._config, self._stored.__contains__, self._take, decode)
        if end in BOUNDS:  # one that was never set is infinite
            module = rule.first_name(request).removesuffix(".linear.weight")
            rule = Mapped(Source(f"{module}.{end}", bare=True, outside=True), np.nan_to_num)
        return rule.build(request)

    def tensors(self, s: TowerSettings) -> dict[str, Tensor]:
        tensors = {
            name: self._tensor(slot.name, name, shape)
            for slot in self._tower.slots(s)
            for name, shape in slot.tensors(s)
        }
        if self._unused:
            unused = listing(sorted(self._unused))
            raise InputError(f"{self._label} has tensors that its config does not use: {unused}", MISMATCH)
        return tensors


def picture_attention(towers: Sequence[Tower], text: Config) -> Iterator[Difference]:
    """In Gemma 4, llama.cpp lets a picture's tokens see each other in the sliding layers alone, and tells by
    the model's width whether they do at all."""
    kinds, whole = {tower.kind for tower in towers}, bool(text.values.get("use_bidirectional_attention"))
    wanted = [whole, whole and "gemma4uv" in kinds]  # in sliding layers, and in the others
    if kinds & {"gemma4v", "gemma4uv"} and wanted != [text.count("hidden_size") not in CAUSAL_WIDTHS, False]:
        cause = "llama.cpp lets a picture's tokens see each other in other layers than the original does."
        yield Difference(
            "use_bidirectional_attention", cause, tolerated=True, settings={"whole_pictures": wanted}
        )


def _row_break(model: WeightSource, text: Config) -> dict[str, int]:
    tokens = model.metadata.read("tokenizer.ggml.tokens", list)
    if _ROW_BREAK not in tokens:
        raise InputError(f"the tokenizer of {model.label} lacks {_ROW_BREAK}", "Restore the model's own.")
    return {"break_id": tokens.index(_ROW_BREAK), "text_rows": text.count("vocab_size")}


def open_projector(
    model: WeightSource,
    towers: Sequence[Tower],
    whole: Config,
    text: Config,
    processor: Config,
    stored: Mapping[str, Stored],
) -> WeightSource:
    """Of the text `model`. `stored` has all of the checkpoint's tensors, by their short names."""
    described = ("general.name", "general.license", "general.base_model")
    metadata, tensors, differences = Metadata(), dict[str, Tensor](), list[Difference]()
    exact = {"exact_merger": True}
    metadata.put("general.architecture", "clip")
    metadata.put("general.type", "mmproj")
    metadata |= {key: value for key, value in model.metadata.items() if key.startswith(described)}
    for tower in towers:
        config = tower.read_config(whole, text)
        config = config.plus(_row_break(model, text)) if isinstance(tower.steps[-1], RowBreaks) else config
        s = tower.settings(metadata, lambda name, flag, config=config: config.flag(flag), {})  # type: ignore[misc]
        metadata.put(s.name("projector_type" if towers[1:] else ".projector_type"), tower.kind)
        for key, value in tower.keys(config, processor).items():
            metadata.put(s.name(key), value)
        tensors |= _Mapper(tower, config, stored, model.label).tensors(s)
        differences += tower.sizing.differences(processor) if tower.modality == "vision" else ()
        exact |= {"exact_blocks": True} if config.values.get("hidden_act") == "gelu" else {}
    metadata |= Original(differences, lambda text: []).to_metadata()
    return WeightSource(
        f"the projector of {model.label}", metadata, tensors, model.files, model.contents, exact=exact
    )

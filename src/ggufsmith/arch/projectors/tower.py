"""A kind of projector: one description that the converter and the runtime share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.projectors.sizing import Sizing
from ggufsmith.arch.projectors.steps import Blocks, RowBreaks, TowerSettings, TowerSlot, TowerStep, slots_of
from ggufsmith.arch.transforms import Rule
from ggufsmith.base.errors import InputError
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import Difference
from ggufsmith.formats.source import WeightSource


@dataclass(frozen=True)
class Framing:
    """The text around an image.

    A chat template prints `placeholder`, and the tokens go between the other two.
    """

    placeholder: str = ""
    opening: str = ""
    closing: str = ""


@dataclass(frozen=True)
class Tower:
    """An encoder of images or audio, with its projection.

    docs/internals/adding-a-family.md explains each field.
    """

    kind: str  # llama.cpp's projector type
    model_types: tuple[str, ...]  # of the whole model
    steps: tuple[TowerStep, ...]
    tensors: Mapping[str, Rule]  # by name, with {} for a layer's number
    modules: tuple[str, ...]  # of the checkpoint, whose tensors are all the tower's
    layer: str = ""
    dropped: str = "(?!)"
    modality: str = "vision"
    merge_key: str = "projector.scale_factor"
    usual_merge: int | None = None  # for the files of other converters that lack the key
    merged_size: bool = False  # whether image_size counts the position table's side in tokens, not patches
    sizing: Sizing = field(default_factory=Sizing)
    framing: Framing = field(default_factory=Framing)
    normal: tuple[list[float], list[float]] | None = None  # the processor's usual mean and deviation
    differences: tuple[Difference, ...] = ()
    exact: Mapping[str, Any] = field(default_factory=dict)
    reads_outer_keys: bool = True  # false where the config's outer keys are the text model's
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    derive: Callable[[Config], Mapping[str, Any]] = lambda config: {}

    def read_config(self, whole: Config, text: Config) -> Config:
        """The tower's section of a model's config, over the model's other keys."""
        own = whole.section(f"{self.modality}_config")
        known = (*self.defaults, *self.fixed) if self.reads_outer_keys else ()
        outer = {key: value for key, value in whole.values.items() if key in known}
        values = {**self.defaults, **outer, **own, "projection_dim": text.count("hidden_size")}
        values |= {key: values[theirs] for key, theirs in self.spellings.items() if theirs in values}
        config = Config(f"the {self.modality}_config of {whole.label}", values, self.spellings)
        for key, value in self.fixed.items():
            config.one_of(key, value)
        return config.plus(self.derive(config))

    def keys(self, config: Config, processor: Config) -> Keys:
        keys: Keys = {
            f".has_{self.modality}_encoder": True,
            "embedding_length": config.count("hidden_size"),
            "projection_dim": config.count("projection_dim"),
            "attention.layer_norm_epsilon": config.real("layer_norm_eps"),
            "block_count": 0,
            "feed_forward_length": 0,
            "attention.head_count": 1,
            **{key: value for step in self.steps for key, value in step.keys(config).items()},
        }
        if self.modality != "vision":
            return keys
        return {
            **keys,
            "image_size": config.count("image_size"),
            "patch_size": config.count("patch_size"),
            self.merge_key: config.count("merge"),
            **self._normal(processor),
            **self.sizing.keys(processor, config),
        }

    def _normal(self, processor: Config) -> Keys:
        """The keys for the mean and deviation of pixels that run from 0 to 1."""
        if abs(processor.real("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
            raise processor.unsupported("rescale_factor", "llama.cpp divides pixels by 255.")
        processor.one_of("do_rescale", True)
        keys = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        if not processor.values.get("do_normalize", bool(self.normal)):
            return keys
        for key, usual in zip(keys, self.normal or [*keys.values()], strict=True):
            stated = processor.values.get(key)
            values = [stated] * 3 if isinstance(stated, int | float) else processor.numbers(key, usual)
            if len(values) != 3 or (key == "image_std" and not all(values)):
                raise processor.invalid(key, "a number for each of three colours")
            keys[key] = [*map(float, values)]
        return keys

    def settings(
        self, metadata: Metadata, present: Callable[[str, str], bool], exact: Mapping[str, Any]
    ) -> TowerSettings:
        return TowerSettings(
            metadata,
            0,
            lambda name, flag, rows: present(name, flag),
            False,
            exact,
            modality=self.modality,
            merge_key=self.merge_key,
            usual_merge=self.usual_merge,
            merged_size=self.merged_size,
        )

    def slots(self, s: TowerSettings) -> Iterator[TowerSlot]:
        return slots_of(self.steps, s, 3)

    def check(self, source: WeightSource) -> TowerSettings:
        """Refuses a projector with a missing or misshapen tensor. A size of 0 is one that no key states."""
        s = self.settings(source.metadata, lambda name, flag: name in source.tensors, source.exact)
        for name, shape in (tensor for slot in self.slots(s) for tensor in slot.tensors(s)):
            found = source.tensors[name].shape if name in source.tensors else ()
            if len(found) != len(shape) or any(a and a != b for a, b in zip(shape, found, strict=True)):
                raise InputError(
                    f"{source.label} lacks a tensor {name} of the shape {list(shape)}",
                    "The file is damaged or was converted wrongly. Convert the model again.",
                )
        return s

    def grid(self, s: TowerSettings, width: int, height: int) -> list[tuple[int, int]]:
        """The row and column of each token of a view with that many pixels."""
        unit = s.patch * s.merge
        breaks = isinstance(self.steps[-1], RowBreaks)
        positions = [(y, x) for y in range(height // unit) for x in range(width // unit + breaks)]
        return positions[:-1] if breaks else positions

    def branches(self, s: TowerSettings) -> int:
        return sum(len(step.branching(s)) for step in self.steps if isinstance(step, Blocks))

    def has_windows(self, s: TowerSettings) -> bool:
        """Whether any layer attends within windows."""
        windows = [step.windows for step in self.steps if isinstance(step, Blocks) and step.windows]
        return any(each.side(s, layer) for each in windows for layer in range(s.depth))

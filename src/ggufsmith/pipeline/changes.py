"""Adapters and overrides that change a model for one run."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.arch.registry import family_of_gguf
from ggufsmith.base.errors import OptionError, UnsupportedError
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.progress import log
from ggufsmith.formats.lora_file import with_adapter
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.assignments import assignment
from ggufsmith.pipeline.options import Paths, one_or_many


def _scaled(given: StrPath) -> tuple[Path, float]:
    name, _, scale = str(given).rpartition(":")
    if not name or as_path(given).exists():
        return as_path(given), 1.0
    with suppress(ValueError):
        if math.isfinite(float(scale)):
            return as_path(name), float(scale)
    raise OptionError(
        f"--lora {given} is no file, and {scale!r} is no scale", "Write it as FILE or FILE:0.5."
    )


@dataclass(frozen=True)
class Changes:
    adapters: Sequence[tuple[Path, float]]
    overrides: Sequence[str]
    rope_base: float | None
    rope_scale: float | None

    @classmethod
    def of(
        cls, lora: Paths, override_kv: Sequence[str], base: float | None, scale: float | None
    ) -> "Changes":
        for option, value in (("--rope-freq-base", base), ("--rope-freq-scale", scale)):
            if value is not None and not 1e-30 < value < 1e30:
                raise OptionError(f"{option} is {value}, but must be a positive number", "Correct it.")
        return cls([_scaled(given) for given in one_or_many(lora)], one_or_many(override_kv), base, scale)

    def apply(self, source: WeightSource) -> WeightSource:
        metadata = Metadata(source.metadata)
        for rule in self.overrides:
            key, metadata[key] = assignment(metadata, rule, "--override-kv")
            if key not in source.metadata:
                log.warning(f"the model has no key {key}, so --override-kv adds it")
        prefix = f"{metadata.architecture}.rope."
        if self.rope_base:
            metadata.put(prefix + "freq_base", float(self.rope_base))
        if self.rope_scale:
            metadata.put(prefix + "scaling.factor", 1 / self.rope_scale)
            if metadata.find(prefix + "scaling.type", str) in (None, "none"):
                metadata.put(prefix + "scaling.type", "linear")
        if metadata != source.metadata:
            source = replace(source, metadata=metadata)
            with suppress(UnsupportedError):  # which only running it need refuse
                leaves = family_of_gguf(metadata).check(source).leaves
                rotates = any(part.cells and part.cells.rope for layer in leaves for part in layer)
                if (self.rope_base or self.rope_scale) and not rotates:
                    raise OptionError(
                        f"{source.label} has no rotary positions", "Drop the --rope-freq options."
                    )
        for path, scale in self.adapters:
            source = with_adapter(source, path, scale)
        return source

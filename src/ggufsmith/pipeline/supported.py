"""The `list` command."""

from dataclasses import dataclass

from ggufsmith.arch.registry import FAMILIES
from ggufsmith.base.options import choose
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table
from ggufsmith.quant.presets import NAMES, PRESETS

KINDS = "all", "presets", "families"
_TESTED_BUILD = "Build 9222"


@dataclass(frozen=True)
class SupportedPreset:
    """Most matrices of a preset have its `base_type`, which takes `bits` per weight.

    A preset that is not `in_llama_quantize` is a name that publishers use.
    """

    name: str
    base_type: str
    bits: float
    in_llama_quantize: bool


@dataclass(frozen=True)
class SupportedFamily:
    """A GGUF `architecture`, and the `model_types` of the checkpoints that convert to it.

    `oldest_llama_cpp` is the oldest that is known to load it, or None if llama.cpp no longer does.
    """

    architecture: str
    model_types: tuple[str, ...]
    oldest_llama_cpp: str | None


@dataclass(frozen=True, repr=False)
class Supported(Result):
    """The presets, the largest first, and the model families."""

    presets: tuple[SupportedPreset, ...] | None
    families: tuple[SupportedFamily, ...] | None

    _main_fields = ("presets", "families")

    def _sections(self) -> Sections:
        if self.presets:
            rows = [
                (each.name, each.base_type, f"{each.bits:5.2f}", "yes" if each.in_llama_quantize else "no")
                for each in self.presets
            ]
            yield Table(rows, ("preset", "base type", "bits of that type", "in llama-quantize"))
        if self.families:
            family_rows = [
                (
                    each.architecture,
                    each.oldest_llama_cpp or "No longer loads it",
                    ", ".join(each.model_types),
                )
                for each in self.families
            ]
            yield Table(family_rows, ("architecture", "oldest llama.cpp", "model_type in config.json"))


def _presets() -> tuple[SupportedPreset, ...]:
    presets = [
        SupportedPreset(name, preset.base.name, preset.base.bits, name in PRESETS and name != "NVFP4")
        for name, preset in NAMES.items()
    ]
    return tuple(sorted(presets, key=lambda preset: (-preset.bits, preset.name)))


def _family(architecture: str) -> SupportedFamily:
    families = [family for family in FAMILIES if family.name == architecture]
    model_types = tuple(dict.fromkeys(family.model_type for family in families))
    oldest = families[0].since or _TESTED_BUILD
    return SupportedFamily(architecture, model_types, oldest if families[0].in_llama_cpp else None)


def list_supported(kind: str = "all") -> Supported:
    """The presets that `quantize` takes, and the model families that convert. `kind` may choose one list."""
    kind = choose("kind", kind, *KINDS)
    architectures = sorted({family.name for family in FAMILIES})
    return Supported(
        _presets() if kind != "families" else None,
        tuple(map(_family, architectures)) if kind != "presets" else None,
    )

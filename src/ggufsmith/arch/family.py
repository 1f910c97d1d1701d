"""A model family: one description that the converter and the runtime share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.parts import Attention, Experts, Gated, Keys, Residual, Slot
from ggufsmith.arch.settings import Settings, read_settings
from ggufsmith.arch.transforms import Rule
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import WeightSource


@dataclass(frozen=True)
class Family:
    """`name` is the GGUF architecture. `defaults` are what transformers takes for absent config keys."""

    name: str
    model_type: str
    hf_class: str
    defaults: Mapping[str, Any]
    wiring: Residual
    mixer: Attention
    ffn: Gated | Experts
    tensors: Mapping[Role, Rule]

    def variant(self, **changes: Any) -> "Family":
        """A family that differs as stated. Its defaults and tensors are added to this one's."""
        for field in ("defaults", "tensors"):
            changes[field] = {**getattr(self, field), **changes.get(field, {})}
        return replace(self, **changes)

    def keys(self, config: Config) -> Keys:
        return {**self.wiring.keys(config), **self.mixer.keys(config), **self.ffn.keys(config)}

    def settings(self, metadata: Metadata) -> Settings:
        return read_settings(metadata, self.wiring.multipliers)

    def slots(self, settings: Settings) -> Iterator[tuple[Role, int | None, Slot]]:
        """Every tensor of the model, with its layer."""
        for role, slot in self.wiring.slots(settings).items():
            yield role, None, slot
        in_layer = self.mixer.slots(settings) | self.ffn.slots(settings)
        for layer in range(settings.layers):
            for role, slot in in_layer.items():
                yield role, layer, slot

    def check(self, source: WeightSource) -> Settings:
        """Refuses a model with a missing, misshapen or unused tensor."""
        settings = self.settings(source.metadata)
        hint = "The file is damaged or was converted wrongly. Convert the model again."
        unused = dict(source.tensors)
        for role, layer, slot in self.slots(settings):
            shapes = {role.tensor(layer): slot.shape}
            if role.tensor(layer) not in unused and not slot.optional:
                raise InputError(f"{source.label} lacks the tensor {role.tensor(layer)}", hint)
            if slot.bias:
                shapes[role.tensor(layer, "bias")] = slot.shape[:1]
            for name, shape in shapes.items():
                if (tensor := unused.pop(name, None)) and tensor.shape != shape:
                    raise InputError(
                        f"{name} in {source.label} has the shape {list(tensor.shape)}, not {list(shape)}",
                        hint,
                    )
        if unused:
            raise UnsupportedError(
                f"{source.label} has tensors that ggufsmith cannot run: {listing(list(unused))}"
            )
        return settings

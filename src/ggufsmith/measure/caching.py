"""Where a running model's results are cached."""

from contextlib import AbstractContextManager
from pathlib import Path
from weakref import WeakKeyDictionary

from ggufsmith.base.store import cache_entry, key_of
from ggufsmith.measure.keys import source_key
from ggufsmith.runtime.model import Model

_keys: WeakKeyDictionary[Model, str] = WeakKeyDictionary()


def model_entry(
    kind: str, model: Model, *settings: object, shared: bool = False
) -> AbstractContextManager[Path]:
    """A GPU's results differ from the CPU's, and so are kept apart."""
    if model not in _keys:
        quantized = any(tensor.type.quantized for tensor in model.source.tensors.values())
        _keys[model] = key_of(
            source_key(model.source), model.ops.name, quantized and model.ops.round_activations
        )
    return cache_entry(kind, key_of(_keys[model], *settings), model.source.label, shared=shared)

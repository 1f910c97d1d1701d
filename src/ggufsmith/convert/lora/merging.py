"""Merges an adapter into its base, a tile at a time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.hadamard import hadamard_rotations
from ggufsmith.arch.transforms import Source, Transposed
from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError
from ggufsmith.convert.lora.adapter import WRONG_BASE, Adapter, Factors, Update, add_product
from ggufsmith.convert.lora.factors import Tracer
from ggufsmith.convert.mapping import Mapper, end_names
from ggufsmith.convert.rotated_rows import rotated_rows
from ggufsmith.convert.stored import FLOATS, Array, CheckpointTensor, as_stored, computed, held
from ggufsmith.convert.tensor_names import short_name
from ggufsmith.formats.blocks import F32, BlockType
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor, LowRank, WeightSource


def resized(config: Config, family: Family, adapter: Adapter) -> Config:
    """The config with the vocabulary size of an embedding that the adapter holds."""
    embedding = (adapter.saved | adapter.trained).get(end_names(family, config, adapter.names)[0])
    return config.plus({"vocab_size": embedding.shape[0]}) if embedding and embedding.shape else config


def _sum(
    base: CheckpointTensor, factors: Callable[[], Factors | None], matrix: int, start: int, stop: int
) -> Floats:
    left, right = (x.reshape(-1, *x.shape[-2:])[matrix] for x in held(factors))
    top = matrix * len(left)
    return add_product(base.rows(top + start, top + stop), left[start:stop], right)


def _lengths(squares: Array) -> Array:
    return np.asarray(np.sqrt(squares), np.float32)


def _updated(base: CheckpointTensor, update: Update, *, inputs_first: bool) -> CheckpointTensor:
    tensor = base.tensor(update.name)

    def factors() -> Factors:
        left, right = update.fitted(
            base.shape[::-1] if inputs_first else base.shape, inputs_first=inputs_first
        )
        return (right.T, left.T) if inputs_first else (left, right)

    factors()
    summed = partial(_sum, base, factors)
    by_column = update.by_input != inputs_first
    magnitudes = update.magnitudes
    if magnitudes is None:
        return computed(update.name, base.shape, tensor.type, summed)
    if magnitudes.shape != (base.shape[by_column],):
        raise InputError(f"the adapter's magnitudes for {update.name} do not fit it", WRONG_BASE)

    @cache
    def column_scales() -> Array:
        squares = sum(np.square(summed(0, *tile), dtype=np.float64).sum(0) for tile in tensor.tiles())
        return np.asarray(magnitudes.array() / _lengths(np.asarray(squares)))

    def values(matrix: int, start: int, stop: int) -> Array:
        x = summed(matrix, start, stop)
        if by_column:
            return np.asarray(x * column_scales())
        row_scales = magnitudes.array()[start:stop] / _lengths(np.square(x, dtype=np.float64).sum(1))
        return np.asarray(x * row_scales[:, None])

    return computed(update.name, base.shape, tensor.type, values)


def _replaced(name: str, base: CheckpointTensor, new: CheckpointTensor) -> CheckpointTensor:
    """A trained tensor in the type of the base's, since trainers keep what they train in float32."""
    type = base.tensor(name).type
    if new.dtype not in FLOATS or not new.shape or 0 in new.shape:
        raise InputError(f"the adapter has {name} as {new.dtype} {list(new.shape)}", "Save it again.")
    height = (1, *new.shape)[-2]
    return computed(
        name, new.shape, type, lambda index, a, b: new.rows(index * height + a, index * height + b)
    )


def _shifted(name: str, base: CheckpointTensor, shift: Floats) -> CheckpointTensor:
    if shift.shape != base.shape:
        raise InputError(f"the adapter's shift of {name} does not fit it", WRONG_BASE)
    return computed(name, base.shape, base.tensor(name).type, lambda *tile: base.rows(0, 1) + shift)


def _with_rows(
    name: str, base: CheckpointTensor, tokens: list[int], new: CheckpointTensor
) -> CheckpointTensor:
    if new.shape[1:] != base.shape[1:] or not all(0 <= token < base.shape[0] for token in tokens):
        raise InputError(f"the adapter's rows of {name} do not fit it", WRONG_BASE)
    ids = np.array(tokens)

    def values(matrix: int, start: int, stop: int) -> Array:
        rows = base.rows(start, stop)
        inside = (ids >= start) & (ids < stop)
        if inside.any():
            rows[ids[inside] - start] = new.array()[inside]
        return rows

    return computed(name, base.shape, base.tensor(name).type, values)


def merge_by_name(
    adapter: Adapter, family: Family, config: Config, stored: Mapping[str, CheckpointTensor]
) -> tuple[dict[str, CheckpointTensor], dict[str, Update]]:
    """The merged tensors, and the updates that the checkpoint has under other names or in another layout."""
    merged = dict(stored)
    names = {short_name(name): name for name in stored}
    embedding, head = ends = end_names(family, config, names)
    adapter = adapter.renamed(dict(zip(end_names(family, config, adapter.names), ends, strict=True)))
    tied = config.flag("tie_word_embeddings") and family.stream.head != "none"
    tied = tied and head not in names and embedding in names

    if embedding in adapter.saved and embedding in names:
        merged[names[embedding]] = _replaced(embedding, stored[names[embedding]], adapter.saved[embedding])
    changed = replace(adapter, rows={name: x for name, x in adapter.rows.items() if name != embedding}).names
    if tied and (head in changed or (embedding in changed and not adapter.tied)):  # they were trained apart
        merged[head] = merged[names[embedding]]
        names[head] = head
        if embedding in adapter.rows:  # PEFT gives a tied head the embedding's rows, unless it has its own
            adapter = replace(adapter, rows={head: adapter.rows[embedding]} | adapter.rows)
    whole = adapter.saved | adapter.trained
    if unmet := dict.fromkeys({*whole, *adapter.shifts, *adapter.rows} - names.keys()):
        raise adapter.unmet(unmet)
    for short, new in whole.items():
        merged[names[short]] = _replaced(short, merged[names[short]], new)
    for short, (tokens, new) in adapter.rows.items():
        merged[names[short]] = _with_rows(short, merged[names[short]], tokens, new)
    for short, shift in adapter.shifts.items():
        merged[names[short]] = _shifted(short, merged[names[short]], shift())

    transposed = tuple(
        f".{rule.rule.module}.weight"
        for rule in family.tensors.values()
        if isinstance(rule, Transposed) and isinstance(rule.rule, Source)
    )
    rest = {}
    for short, update in adapter.updates.items():
        if short in names and not update.flipped:
            merged[names[short]] = _updated(
                merged[names[short]], update, inputs_first=short.endswith(transposed)
            )
        else:
            rest[short] = update
    return merged, rest


def merge_by_rule(
    adapter: Adapter,
    updates: Mapping[str, Update],
    mapper: Mapper,
    blueprint: Blueprint,
    tensors: dict[str, LazyTensor],
) -> None:
    """Merges the updates of experts in GGUF layout, since transformers stacks experts as it loads them."""
    tracer = Tracer({name: update for name, update in updates.items() if not update.magnitudes})

    def add(name: str, factors: Callable[[], Factors | None], type: BlockType) -> LazyTensor:
        base = as_stored(tensors[name])
        return computed(name, base.shape, type, partial(_sum, base, factors)).tensor(name)

    for name, rule, request in mapper.requests(blueprint):
        if name in tensors and (factors := partial(tracer.factors, rule, request))():
            own = tensors[name].type
            tensors[name] = add(
                name, factors, tensors[Role.EMBEDDING.tensor()].type if own.quantized else own
            )
    if unmet := {update.name: update for name, update in updates.items() if name not in tracer.met}:
        raise adapter.unmet(unmet)


def _scaled_factors(name: str, low: LowRank) -> Factors:
    a = as_stored(low.a).array()
    b = as_stored(low.b).array() * np.float32(low.scale)
    return (a, b.T) if name == Role.EMBEDDING.tensor() else (b, a)


def merge_adapters(source: WeightSource) -> WeightSource:
    """The model with GGUF adapters merged. A merged tensor is float32, so that it is rounded only once."""
    tensors = dict(source.tensors)
    rotations = hadamard_rotations(source) if source.adapters else {}
    for name, adapters in source.adapters.items():
        for given in adapters:
            low = given
            if name in rotations:  # an adapter is for the plain inputs, and this matrix for rotated ones
                low = replace(given, a=rotated_rows(given.a, rotations[name]))
            summed = partial(_sum, as_stored(tensors[name]), partial(_scaled_factors, name, low))
            tensors[name] = computed(name, tensors[name].shape, F32, summed).tensor(name)
    return replace(source, tensors=tensors, adapters={}, merged=source.adapters)


def merge_towers(adapter: Adapter, stored: Mapping[str, CheckpointTensor]) -> dict[str, CheckpointTensor]:
    """The towers' tensors with the adapter merged. `stored` is keyed by short names."""
    if unmet := dict.fromkeys(adapter.names - stored.keys()):
        raise adapter.unmet(unmet)
    merged = dict(stored)
    for name, new in (adapter.saved | adapter.trained).items():
        merged[name] = _replaced(name, merged[name], new)
    for name, shift in adapter.shifts.items():
        merged[name] = _shifted(name, merged[name], shift())
    for name, update in adapter.updates.items():
        merged[name] = _updated(merged[name], update, inputs_first=False)
    return merged

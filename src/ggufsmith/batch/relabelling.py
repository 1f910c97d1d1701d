"""Gives a finished file the metadata that its model has now. Its tensors are copied, or are left alone."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ggufsmith.base.digests import move, note_digest
from ggufsmith.base.errors import InputError, writing
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.running_digest import RunningDigest
from ggufsmith.batch.fetching import local_copies
from ggufsmith.batch.lineage import Lineage
from ggufsmith.batch.products import Product
from ggufsmith.batch.steps import Step
from ggufsmith.export.ollama import modelfile_text
from ggufsmith.export.writer import Destination, relabelled
from ggufsmith.formats.gguf_reader import read_gguf, read_gguf_file
from ggufsmith.formats.gguf_writer import GgufLayout, TensorRows
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.files import copied_rows


class Relabelled(NamedTuple):
    """A model's files, of which some may be only on the Hub, and the size of its shards together."""

    files: list[Path]
    size: int


def _hashed(rows: Iterable[TensorRows], layout: GgufLayout, digest: RunningDigest) -> Iterator[TensorRows]:
    """The same rows, which `digest` takes in while they are written as one file."""
    with digest.writing(0, memoryview(layout.header)):
        pass
    for each in rows:
        offset = layout.offsets[each.name] + each.start * layout.tensors[each.name].row_bytes
        with digest.writing(offset, each.data.reshape(-1).data):
            yield each


def _copy(old: WeightSource, layout: GgufLayout, destination: Destination) -> list[Path]:
    destination.check(layout)
    with closing(copied_rows(old, layout)) as rows, ThreadPoolExecutor(1) as hashing:
        if len(destination.shards(layout)) > 1:  # which get a digest of each other at the end
            destination.write(layout, rows)
        else:
            digest = RunningDigest(hashing)
            destination.write(layout, _hashed(rows, layout, digest))
            if known := digest.result(layout.size):
                note_digest(destination.path, known.hex())
    return [*destination.files(layout)]


def _rewrite_whole(source: WeightSource, donor: Product, destination: Destination, repo: str) -> Relabelled:
    old = read_gguf(local_copies(donor, repo)[0])
    layout = GgufLayout(relabelled(source.metadata, old.metadata), old.tensors)
    return Relabelled(_copy(old, layout, destination), destination.size(layout))


def _rewrite_first_shard(
    source: WeightSource, product: Product, destination: Destination, repo: str
) -> Relabelled | None:
    """Writes only the first shard and any Modelfile. Gives None if that shard would get too large."""
    first, *others = product.shards()
    old = read_gguf_file(local_copies(product, repo, only_first=True)[0])
    metadata = relabelled(source.metadata, old.metadata)
    metadata.update({key: value for key, value in old.metadata.items() if key.startswith("split.")})
    layout = GgufLayout(metadata, old.tensors)
    limit = destination.splitting.bytes
    if limit and old.tensors and layout.size > limit:
        return None
    folder = destination.path.parent
    shards = _copy(old, layout, Destination(folder / first.name, (), force=True))
    for path in others:
        is_placed = path.parent.parent != product.work  # or else its folder is about to be removed
        shards.append(path if is_placed else folder / path.name)
        if not is_placed:
            move(path, shards[-1])
    for path in destination.beside:
        text = modelfile_text(metadata, shards, destination.projector, destination.system)
        write_atomically(path, text.encode())
    growth = layout.size - old.files[0].stat().st_size
    return Relabelled([*shards, *destination.beside], product.receipt()["facts"]["size"] + growth)


def relabel(step: Step, source: WeightSource, product: Product, destination: Destination) -> Relabelled:
    """Writes the step's files at the `destination`. The donor's stay until they are replaced."""
    donor = donor_of(step, product)
    lineage = Lineage(*step.details["lineage"])
    old = Lineage.of(donor)
    if not (old and old.weights == lineage.weights and donor.current()):
        raise InputError(f"a file of {donor.work.name} was changed during the run", "Run the job again.")
    folder = destination.path.parent
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    [old_recipe] = [path for path in donor.current() if path.suffix == ".toml"]
    recipe = destination.path.with_suffix(".recipe.toml")
    write_atomically(recipe, old_recipe.read_bytes())

    made = None
    if donor == product and donor.shards()[1:] and old.splitting == lineage.splitting:
        made = _rewrite_first_shard(source, product, destination, step.repo)
    made = made or _rewrite_whole(source, donor, destination, step.repo)
    return Relabelled([*made.files, recipe], made.size)


def donor_of(step: Step, product: Product) -> Product:
    folder = product.folder.with_name(step.details["donor"])
    return product if folder == product.folder else Product(folder, product.owner)

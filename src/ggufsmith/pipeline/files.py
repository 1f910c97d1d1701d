"""The `split`, `merge` and `edit` commands. Each copies the tensors byte for byte."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.options import taking
from ggufsmith.base.outputs import claimed
from ggufsmith.base.progress import log, progress
from ggufsmith.convert.hub_gguf import gguf_on_the_hub
from ggufsmith.export.edits import FILE_EDITS, Edits
from ggufsmith.export.writer import Destination
from ggufsmith.formats.gguf_reader import read_gguf, read_gguf_file, unsharded_name
from ggufsmith.formats.gguf_writer import GgufLayout, TensorRows
from ggufsmith.formats.imatrix import holds_imatrix
from ggufsmith.formats.plan import Choice, Plan
from ggufsmith.formats.shards import Splitting, as_one_file
from ggufsmith.formats.source import TILE, WeightSource
from ggufsmith.pipeline.inspect import preset_name
from ggufsmith.pipeline.model_file import ModelFile, describe
from ggufsmith.pipeline.output_paths import output_folder, output_path

_TILES_AHEAD = 2


def open_gguf(model: StrPath) -> WeightSource:
    """A GGUF as it is stored, whatever its family and its faults."""
    on_the_hub = gguf_on_the_hub(model)
    path = on_the_hub.download() if on_the_hub else as_path(model)
    if path.is_dir():
        raise InputError(f"{path} is a folder", "Give a GGUF file. `convert` makes one from a checkpoint.")
    source = read_gguf(path)
    if holds_imatrix(source):
        raise InputError(f"{path} holds an imatrix, and is not a model", "`inspect` checks and describes it.")
    return source


def _output_path(output: StrPath | None, source: WeightSource) -> Path:
    """The file named, or the model's own name in the folder named or the current one."""
    return output_path(output, unsharded_name(source.files[0].name))


def copied_rows(source: WeightSource, layout: GgufLayout) -> Generator[TensorRows, None, None]:
    """The tensors' rows in the file's order. A thread reads the next tiles while the caller writes one."""

    def read(name: str, start: int, stop: int) -> TensorRows:
        return TensorRows(name, start, source.tensors[name].read(start, stop))

    pending = deque[Future[TensorRows]]()
    weights = sum(tensor.weights for tensor in layout.tensors.values())
    with ThreadPoolExecutor(1) as reader, progress("Copying the tensors", weights) as advance:
        for name, tensor in layout.tensors.items():
            for start, stop in tensor.tiles(2 * TILE):
                pending.append(reader.submit(read, name, start, stop))
                if len(pending) > _TILES_AHEAD:
                    yield pending.popleft().result()
                advance((stop - start) * tensor.columns)
        while pending:
            yield pending.popleft().result()


def _copy(source: WeightSource, destination: Destination, layout: GgufLayout) -> ModelFile:
    """Writes the tensors that the layout has, and reports on all."""
    destination.check(layout)
    with claimed(destination.path), closing(copied_rows(source, layout)) as rows:
        destination.write(layout, rows)
    choices = {name: Choice(tensor.shape, tensor.type, "copied") for name, tensor in source.tensors.items()}
    plan = Plan(preset_name(source.metadata) or "none", 0, choices)
    return describe(destination, plan, layout, written=True)


def _whole(source: WeightSource) -> GgufLayout:
    return GgufLayout(as_one_file(source.metadata), source.tensors)


def split_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    split_max_size: int | str | None = None,
    split_max_tensors: int | None = None,
    metadata_shard: bool = False,
    force: bool = False,
) -> ModelFile:
    """Writes a GGUF, or a set of shards, as shards that keep to both limits."""
    splitting = Splitting.of(split_max_size, split_max_tensors, metadata_shard=metadata_shard)
    if not splitting:
        raise OptionError(
            "no limit is given for a shard", "Give --split-max-size, --split-max-tensors or --metadata-shard."
        )
    source = open_gguf(model)
    if source.metadata.find("general.type", str) == "adapter":
        raise OptionError(f"{source.label} is an adapter", "llama.cpp loads one only as a single file.")
    destination = Destination(_output_path(output, source), source.files, force, splitting)
    layout = _whole(source)
    if len(destination.shards(layout)) == 1:
        log.info("the model fits in one shard, which is a plain file")
    with output_folder(output):
        return _copy(source, destination, layout)


def merge_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    modelfile: bool = False,
    system: str | None = None,
    force: bool = False,
) -> ModelFile:
    """Writes the model that `model` is any shard of as one file. The shards are kept."""
    source = open_gguf(model)
    destination = Destination(
        _output_path(output, source), source.files, force, modelfile=modelfile, system=system
    )
    with output_folder(output):
        return _copy(source, destination, _whole(source))


def _edit_in_place(source: WeightSource) -> ModelFile:
    """Rewrites the first shard, which alone has the metadata."""
    first = source.files[0]
    layout = GgufLayout(source.metadata, read_gguf_file(first).tensors)
    report = _copy(source, Destination(first, (), force=True), layout)
    return replace(report, files=source.files, size=sum(path.stat().st_size for path in source.files))


@taking(FILE_EDITS)
def edit_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    remove: Sequence[str] = (),
    in_place: bool = False,
    split_max_size: int | str | None = None,
    modelfile: bool = False,
    system: str | None = None,
    force: bool = False,
    **given: Any,
) -> ModelFile:
    """Changes a GGUF's metadata, in a copy at `output` or `in_place`. `metadata` holds KEY=VALUE rules,
    which apply after the keys in `remove` are gone."""
    if in_place == (output is not None):
        raise OptionError("an edit goes either to a new file or in place", "Give one of -o and --in-place.")
    if in_place and gguf_on_the_hub(model):
        raise OptionError(f"{model} is on the Hub, and cannot be edited in place", "Give -o.")
    edits = Edits(remove=remove, **given)
    splitting = Splitting.of(split_max_size)
    if in_place and (splitting or modelfile or system is not None):
        raise OptionError(
            "--split-max-size, --modelfile and --system are for a new file", "Give -o, not --in-place."
        )
    if not (edits.sets_keys or modelfile):
        raise OptionError("there is nothing to change", "Give --set, --remove, --name or --chat-template.")
    source = edits.apply(open_gguf(model))
    if in_place:
        return _edit_in_place(source)
    path = _output_path(output, source)
    destination = Destination(path, [*source.files, *edits.files], force, splitting, modelfile, system=system)
    with output_folder(output):
        return _copy(source, destination, _whole(source))

"""Writes a model as one file or as shards, perhaps with a Modelfile. Its rows come rounded."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gguf import GGML_QUANT_VERSION

from ggufsmith.base.errors import DownloadError, InputError, OptionError, UnsupportedError
from ggufsmith.base.options import refuse_unused
from ggufsmith.base.outputs import Record, check_output, check_room, give_names
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.base.system import host
from ggufsmith.base.unfinished_run import Fingerprint, UnfinishedRun
from ggufsmith.export.ollama import modelfile_text, require_plain_name, require_plain_system
from ggufsmith.formats.gguf_writer import GgufLayout, TensorRows, file_sizes, shards_writer
from ggufsmith.formats.keys import HADAMARD
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.mtp import as_drafter, is_drafter
from ggufsmith.formats.plan import TYPES_KEY, Plan
from ggufsmith.formats.shards import Splitting, as_one_file
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.model import QuantizedModel, partial_files
from ggufsmith.quant.rotation import rotation_marker, rotation_metadata
from ggufsmith.quant.tensor_scales import with_scales

# How the keys begin that say how a file's tensors were made, and all that `file_layout` sets.
_OF_THE_ROUNDING = "quantize.imatrix.", TYPES_KEY
_OF_THE_FILE = *_OF_THE_ROUNDING, "general.quantization_version", "general.file_type", HADAMARD


@dataclass(frozen=True)
class Provenance:
    """What a file says of its calibration. Without a count of `entries`, that covered every quantized
    tensor."""

    origin: str
    dataset: str
    chunks: int = 0
    entries: int = 0


def _kept_from(source: Metadata) -> Metadata:
    kept = as_one_file(source).items()
    return Metadata({key: value for key, value in kept if not key.startswith(_OF_THE_ROUNDING)})


def file_layout(source: WeightSource, plan: Plan, provenance: Provenance | None = None) -> GgufLayout:
    metadata = _kept_from(source.metadata)
    metadata.put("general.quantization_version", GGML_QUANT_VERSION)
    metadata.put("general.file_type", plan.file_type)
    if plan.types:
        metadata.put(TYPES_KEY, plan.types)
    if provenance:
        quantized = sum(choice.type.quantized for choice in plan.tensors.values())
        metadata.put("quantize.imatrix.file", provenance.origin)
        metadata.put("quantize.imatrix.dataset", provenance.dataset)
        metadata.put("quantize.imatrix.entries_count", provenance.entries or quantized)
        metadata.put("quantize.imatrix.chunks_count", provenance.chunks)
    tensors = with_scales(source, plan)
    if plan.rotation:
        metadata.update(rotation_metadata(source, plan.rotation))
        tensors.update(rotation_marker(source))
    return GgufLayout(metadata, tensors)


def relabelled(source: Metadata, old: Metadata) -> Metadata:
    """The metadata of a file that was `old`, if it were made of a `source` with the same weights."""
    metadata = _kept_from(source)
    metadata.update({key: value for key, value in old.items() if key.startswith(_OF_THE_FILE)})
    return metadata


def refuse_modelfile_for_drafter(source: WeightSource, modelfile: bool) -> None:
    if modelfile and is_drafter(source):
        raise OptionError(f"{as_drafter(source)}, which Ollama cannot run", "Drop --modelfile.")


def require_modelfile(system: str | None, modelfile: bool) -> None:
    """Refuses a system prompt that has no Modelfile to go in, or that a Modelfile cannot hold."""
    if system is None:
        return
    if not modelfile:
        refuse_unused(["--system"], "it is the system prompt of a Modelfile", "Add --modelfile")
    require_plain_system(system)


@dataclass(frozen=True)
class Destination:
    """Where a model is written, and in which files.

    `path` is the name of the model as one file. No output may be one of the `inputs`. The `layout` that each
    method takes is that of the whole model.
    """

    path: Path
    inputs: Sequence[Path]
    force: bool
    splitting: Splitting = field(default_factory=Splitting)
    modelfile: bool = False
    projector: str | None = None  # the name of a file beside it, for the Modelfile
    system: str | None = None  # a system prompt, for the Modelfile
    run: UnfinishedRun | None = None  # lets the same command go on, if it is stopped after the writing

    def __post_init__(self) -> None:
        require_modelfile(self.system, self.modelfile)
        for name in filter(None, (self.path.name, self.projector)) if self.modelfile else ():
            require_plain_name(Path(name))

    @property
    def beside(self) -> list[Path]:
        """The Modelfile, if there is one."""
        name = f"{self.path.name.removesuffix('.gguf')}.Modelfile"
        return [self.path.with_name(name)] if self.modelfile else []

    def shards(self, layout: GgufLayout) -> dict[Path, GgufLayout]:
        return self.splitting.cut(layout, self.path)

    def files(self, layout: GgufLayout) -> tuple[Path, ...]:
        return (*self.shards(layout), *self.beside)

    def size(self, layout: GgufLayout) -> int:
        """The size of the model's files together, without the Modelfile."""
        return sum(shard.size for shard in self.shards(layout).values())

    @property
    def stopped_files(self) -> set[Path]:
        """The files that a stopped run of the same command wrote. They are in no run's way."""
        return self.run.stopped_files if self.run else set()

    def bytes_to_add(self, size: int) -> int:
        """The room that a model of that size takes, beyond what a stopped run has written of it."""
        if self.stopped_files:
            return 0
        written = sum(map(host.bytes_on_disk, partial_files(self.path)))
        return max(0, size - written)

    def _check(self, files: Iterable[Path], size: int) -> None:
        for path in files:
            check_output(path, self.inputs, force=self.force or path in self.stopped_files)
        check_room(self.path, self.bytes_to_add(size))

    def check_ahead(self, size: int) -> None:
        """What can be refused while only a size is known. Shards are named by their number, which is not."""
        self._check(self.beside + ([] if self.splitting else [self.path]), size)

    def check(self, layout: GgufLayout) -> None:
        """Refuses, before any long work, files that cannot or must not be written."""
        self._check(self.files(layout), self.size(layout))

    def is_written(self, layout: GgufLayout) -> bool:
        """Whether a stopped run of the same command has written the whole model."""
        if not (self.run and self.run.has_written(self.files(layout), layout.header)):
            return False
        log.info(f"resuming after {self.files(layout)[0]}, which a stopped run of this command wrote")
        return True

    def _begin(self, layout: GgufLayout) -> tuple[dict[Path, GgufLayout], dict[Path, bytes], Record | None]:
        """Clears the way. Gives the shards, the content of any Modelfile, and what records them as ours."""
        for path in self.stopped_files:  # only some of its shards, or other types under `--fit auto`
            path.unlink()
        shards = self.shards(layout)
        for shard in shards.values():
            if self.splitting.bytes and shard.size > self.splitting.bytes:
                content = next(iter(shard.tensors), "the metadata")
                log.warning(f"{content} cannot be divided, so its shard has {format_size(shard.size)}")
        texts = {
            path: modelfile_text(layout.metadata, list(shards), self.projector, self.system).encode()
            for path in self.beside
        }
        record = partial(self.run.record, header=layout.header) if self.run else None
        return shards, texts, record

    def write(self, layout: GgufLayout, tensors: Iterable[TensorRows]) -> None:
        """Writes the `tensors`, which may come in any order. If it is stopped, nothing is left."""
        shards, texts, record = self._begin(layout)
        with shards_writer(shards, texts, force=self.force, record=record) as write:
            for rows in tensors:
                write(*rows)

    @contextmanager
    def quantized_model(self, layout: GgufLayout, fingerprint: Fingerprint) -> Iterator[QuantizedModel]:
        """The model to write tensors into, whose files take their names when the block ends.

        If the run is stopped or fails, what it has committed stays for the next run with that fingerprint.
        If its input is refused, nothing stays.
        """
        shards, texts, record = self._begin(layout)
        quantized = QuantizedModel(self.path, shards, file_sizes(shards, texts), fingerprint)
        try:
            quantized.open()
            yield quantized
            quantized.commit()
            for path, content in texts.items():
                quantized.files[path].write(0, content)
            quantized.writer.finish()
            give_names(quantized.temporaries, force=self.force, record=record)
        except BaseException as error:
            is_refusal = isinstance(error, InputError | OptionError | UnsupportedError)
            if (is_refusal and not isinstance(error, DownloadError)) or not quantized.is_resumable:
                quantized.discard()
            raise
        quantized.discard()

    def finish(self) -> None:
        """Ends the run. From now on its files are in the way of the same command, as any others are."""
        if self.run:
            self.run.finish()

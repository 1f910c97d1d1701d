"""Where a model is written: one file or shards, and perhaps a Modelfile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ggufsmith.base.outputs import check_output, check_room
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.gguf_writer import GgufLayout, WriteRows, shards_writer
from ggufsmith.formats.shards import Splitting
from ggufsmith.pipeline.modelfile import modelfile_text, require_plain_name


@dataclass(frozen=True)
class Destination:
    """`path` is the name of the model as one file. No output may be one of the `inputs`. Each `layout` is
    that of the whole model."""

    path: Path
    inputs: Sequence[Path]
    force: bool
    splitting: Splitting = field(default_factory=Splitting)
    modelfile: bool = False

    def __post_init__(self) -> None:
        if self.modelfile:
            require_plain_name(self.path)

    @property
    def _beside(self) -> list[Path]:
        return [self.path.with_name(f"{self.path.name.removesuffix('.gguf')}.Modelfile")] * self.modelfile

    def shards(self, layout: GgufLayout) -> dict[Path, GgufLayout]:
        return self.splitting.cut(layout, self.path)

    def files(self, layout: GgufLayout) -> tuple[Path, ...]:
        return (*self.shards(layout), *self._beside)

    def size(self, layout: GgufLayout) -> int:
        """Of the model's files together, without the Modelfile."""
        return sum(shard.size for shard in self.shards(layout).values())

    def check_ahead(self, size: int) -> None:
        """What can be refused while only a size is known. Shards are named by their number, which is not."""
        check_room(self.path, size)
        for path in self._beside + ([] if self.splitting else [self.path]):
            check_output(path, self.inputs, force=self.force)

    def check(self, layout: GgufLayout) -> None:
        """Refuses, before any long work, files that cannot or must not be written."""
        for path in self.files(layout):
            check_output(path, self.inputs, force=self.force)
        check_room(self.path, self.size(layout))

    @contextmanager
    def writer(self, layout: GgufLayout) -> Iterator[WriteRows]:
        shards = self.shards(layout)
        for shard in shards.values():
            if self.splitting.bytes and shard.size > self.splitting.bytes:
                content = next(iter(shard.tensors), "the metadata")
                log.warning(f"{content} cannot be divided, so its shard has {format_size(shard.size)}")
        texts = {path: modelfile_text(layout.metadata, list(shards)).encode() for path in self._beside}
        with shards_writer(shards, texts, force=self.force) as write:
            yield write

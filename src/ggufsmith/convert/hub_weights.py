"""A checkpoint's weights on the Hub. A dry run or a refusal downloads only their headers."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Lock

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.digests import file_digest
from ggufsmith.base.disks import free_bytes
from ggufsmith.base.errors import OptionError
from ggufsmith.convert.hub import HubModel
from ggufsmith.convert.remote_safetensors import remote_shards
from ggufsmith.convert.stored import CheckpointTensor
from ggufsmith.convert.streaming import Stream
from ggufsmith.convert.tensor_names import unwrapped
from ggufsmith.convert.weight_files import WeightFiles, read_weights
from ggufsmith.formats.source import Layout, LazyTensor


def _download(model: HubModel) -> WeightFiles:
    return read_weights(model.download(model.weight_names, large=True), model.weight_entry)


class HubWeights:
    """Safetensors files that are downloaded whole when a tensor is first read, or else are streamed.

    Where `stream` is None, they are streamed if they do not fit the disk of the Hub's cache.
    """

    def __init__(self, model: HubModel, stream: bool | None) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self._model = model
        self._shards = remote_shards(model)
        self._stream = Stream(self._shards, model.label)
        self._downloading = Lock()
        self._downloaded: WeightFiles | None = None
        self.size = sum(shard.file.size for shard in self._shards)
        self.may_stream = stream is not False
        self.is_streamed = bool(stream)
        if stream is None:
            self.is_streamed = model.bytes_to_download() > free_bytes(Path(HF_HUB_CACHE))

    @property
    def disk_bytes(self) -> int:
        return self._stream.window_bytes if self.is_streamed else self._model.bytes_to_download()

    def expect(self, layers: Sequence[int]) -> None:
        self._stream.expect(layers)

    def close(self) -> None:
        self._stream.close()

    def download(self) -> WeightFiles:
        with self._downloading:
            self._downloaded = self._downloaded or _download(self._model)
            return self._downloaded

    def _open(self, name: str, stored_name: str, layout: Layout) -> LazyTensor:
        def read(start: int, stop: int) -> Bytes:
            if self.is_streamed:
                return self._stream.tensor(stored_name, layout).read(start, stop)
            return self.download().tensors[name].open(layout).read(start, stop)

        return LazyTensor(layout.shape, layout.type, read)

    def _contents(self) -> Mapping[str, str]:
        """A file that is read from this machine may have been changed. The Hub states the others' digests."""
        model = self._model
        if self.is_streamed:
            return {name: model.digests.get(name, f"{model.commit}/{name}") for name in model.weight_names}
        absent = set(model.absent_weights)
        if not absent or not absent <= model.digests.keys():
            return self.download().contents()
        return {
            name: model.digests[name] if name in absent else file_digest(model.folder / name)
            for name in model.weight_names
        }

    def files(self) -> WeightFiles:
        listed = {x.name: (x, shard.dtypes[x.name]) for shard in self._shards for x in shard.extents}
        tensors = {
            name: CheckpointTensor(dtype, extent.shape, partial(self._open, name, extent.name))
            for name, (extent, dtype) in unwrapped(listed).items()
        }
        return WeightFiles(tensors, self._contents, self._shards[0].format, remote=self)


def hub_weights(model: HubModel, stream: bool | None = False) -> WeightFiles:
    """A model's weights. If all are in the Hub's cache, they are read there, whatever `stream` says."""
    if not model.absent_weights:
        return read_weights(model.folder, model.weight_entry)
    if all(name.endswith(".safetensors") for name in model.weight_names):
        return HubWeights(model, stream).files()
    if stream:
        raise OptionError(
            f"{model.label} has no safetensors, and only those can be streamed", "Drop --stream."
        )
    return _download(model)

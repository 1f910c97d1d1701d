"""Reads a checkpoint on the Hub without downloading it whole: its chunks, and its tensors in them."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from threading import Lock

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.records import key_of
from ggufsmith.convert.remote_file import RemoteFile
from ggufsmith.convert.remote_safetensors import RemoteShard
from ggufsmith.convert.window import Chunk, Group, Window
from ggufsmith.formats.source import Layout, LazyTensor
from ggufsmith.formats.unfinished import Extent, refuse_zero_tail

_CHUNK = 1 << 24  # bytes. The Hub limits requests, and a killed run loses the chunks that are under way.
_SMALL = 1 << 18  # bytes of a tensor such as a norm, which may be read long after its layer
_IN_A_LIST = re.compile(r"(.*?\.)(\d+)\.")


def _groups(extents: Sequence[Extent]) -> dict[str, Group]:
    """The group of each tensor. The layers are the list of modules that has the most bytes.

    A wrong guess costs only time and traffic, since any chunk is fetched when it is read.
    """
    listed = {extent.name: _IN_A_LIST.match(extent.name) for extent in extents}
    bytes_by_prefix = Counter[str]()
    for extent in extents:
        if match := listed[extent.name]:
            bytes_by_prefix[match[1]] += extent.size
    of_layers = max(bytes_by_prefix, key=bytes_by_prefix.__getitem__, default=None)
    groups: dict[str, Group] = {}
    for name, match in listed.items():
        if match and match[1] == of_layers:
            groups[name] = int(match[2])
        else:  # a tower's blocks and MTP layers are each fetched together
            groups[name] = match[0] if match else name
    return groups


class Stream:
    """The tensors of those `shards`, which pass through a window on disk. That opens at the first read."""

    def __init__(self, shards: Sequence[RemoteShard], label: str) -> None:
        self._shards = shards
        self._label = label
        self._places = {extent.name: (shard.file, extent) for shard in shards for extent in shard.extents}
        self._opening = Lock()
        self._open_window: Window | None = None

    @cached_property
    def _chunks(self) -> dict[RemoteFile, list[Chunk]]:
        """Each file's chunks, in order. Neighbouring tensors of one group share them."""
        groups = _groups([extent for _, extent in self._places.values()])
        chunks: dict[RemoteFile, list[Chunk]] = defaultdict(list)
        number = 0
        for shard in self._shards:
            runs = groupby(shard.extents, lambda extent: (groups[extent.name], extent.size <= _SMALL))
            for (group, small), neighbours in runs:
                extents = list(neighbours)
                end = extents[-1].offset + extents[-1].size
                for start in range(extents[0].offset, end, _CHUNK):
                    stop = min(start + _CHUNK, end)
                    chunks[shard.file].append(Chunk(number, shard.file, start, stop, group, small))
                    number += 1
        return chunks

    @cached_property
    def _group_bytes(self) -> Counter[Group]:
        sizes = Counter[Group]()
        for chunks in self._chunks.values():
            for chunk in chunks:
                sizes[chunk.group] += chunk.size
        return sizes

    @property
    def _head(self) -> Group | None:
        """The head or, where it is tied, the embedding, which is the largest tensor outside the layers."""
        outside = [group for group in self._group_bytes if isinstance(group, str) and not group.endswith(".")]
        return max(outside, key=lambda name: (self._group_bytes[name], "head" in name), default=None)

    @property
    def window_bytes(self) -> int:
        """The disk that the window takes: a layer, and the next layer or the head."""
        sizes = self._group_bytes
        layer = max((size for group, size in sizes.items() if isinstance(group, int)), default=0)
        return layer + max(sizes.values(), default=0)

    @property
    def _window(self) -> Window:
        with self._opening:
            if self._open_window is None:
                for shard in self._shards:
                    refuse_zero_tail(shard.file, shard.extents)
                chunks = [chunk for of_file in self._chunks.values() for chunk in of_file]
                key = key_of([(chunk.file.commit, chunk.file.path, chunk.start) for chunk in chunks])
                self._open_window = Window(chunks, self._head, key, self._label)
            return self._open_window

    def expect(self, layers: Sequence[int]) -> None:
        self._window.expect(layers)

    def _read(self, file: RemoteFile, offset: int, size: int) -> Bytes:
        window = self._window
        chunks = self._chunks[file]
        data = np.empty(size, np.uint8)
        index = bisect_right(chunks, offset, key=lambda chunk: chunk.start) - 1
        done = 0
        while done < size:
            count = min(size - done, chunks[index].stop - offset - done)
            window.read_into(data[done : done + count], chunks[index], offset + done)
            done += count
            index += 1
        return data

    def tensor(self, name: str, layout: Layout) -> LazyTensor:
        """The tensor that has that name in its file."""
        file, extent = self._places[name]
        size = layout.row_bytes

        def read(start: int, stop: int) -> Bytes:
            return self._read(file, extent.offset + start * size, (stop - start) * size).reshape(-1, size)

        return LazyTensor(layout.shape, layout.type, read)

    def close(self) -> None:
        with self._opening:
            if self._open_window:
                self._open_window.close()

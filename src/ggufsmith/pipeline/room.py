"""What a run that writes a model claims of the machine's disks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ggufsmith.base.disks import Claim, free_bytes, on_one_disk
from ggufsmith.base.machine import cache_root
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.cache.store import remove_windows
from ggufsmith.export.writer import Destination
from ggufsmith.formats.source import RemoteWeights, WeightSource
from ggufsmith.pipeline.projector import Projector

_OTHER_CACHE = "set GGUFSMITH_CACHE to a folder on another disk"
_OTHER_OUTPUT = "write to another disk with -o"


def _claim_of(remote: RemoteWeights) -> Claim:
    from huggingface_hub.constants import HF_HUB_CACHE

    if remote.is_streamed:
        return Claim(cache_root(), remote.disk_bytes, "the stream's window", _OTHER_CACHE)
    remedy = "set HF_HOME to a folder on another disk"
    return Claim(Path(HF_HUB_CACHE), remote.disk_bytes, "the download", remedy)


def stream_if_crowded(source: WeightSource, others: Sequence[Claim]) -> None:
    """Streams a Hub model whose download would not fit its disk beside the `others`."""
    remote = source.remote
    if remote and remote.may_stream and not remote.is_streamed:
        download = _claim_of(remote)
        sharing = sum(claim.size for claim in others if on_one_disk(claim.folder, download.folder))
        remote.is_streamed = download.size > max(0, free_bytes(download.folder) - sharing)


def download_claims(source: WeightSource) -> list[Claim]:
    """The claim of a Hub model's weights that are not downloaded yet, if there are any."""
    return [_claim_of(source.remote)] if source.remote else []


def note_streaming(source: WeightSource, passes: int) -> None:
    if source.stream and passes:
        times = {1: "once", 2: "twice"}.get(passes, f"{passes} times")
        log.info(
            f"{source.label} is streamed through {format_size(source.stream.disk_bytes)} of disk, "
            f"so its {format_size(source.stream.size)} are downloaded {times}"
        )


def source_claims(source: WeightSource, others: Sequence[Claim], passes: int) -> list[Claim]:
    """Decides whether a run of that many `passes` streams its model, and gives the model's claims."""
    stream_if_crowded(source, others)
    note_streaming(source, passes)
    return download_claims(source)


@contextmanager
def removing_windows(source: WeightSource) -> Iterator[None]:
    """A run's block. If it succeeds, what it has streamed is removed. A stopped run keeps that to resume."""
    try:
        yield
    finally:
        source.close()
    if source.stream:
        remove_windows()


def scratch_claim(size: int) -> Claim:
    return Claim(cache_root(), size, "scratch files", _OTHER_CACHE)


def file_claims(destination: Destination, size: int, projector: Projector | None) -> list[Claim]:
    """The claims of the model's `size` and of the projector, but for what is there already."""
    folder = destination.path.parent
    claims = [Claim(folder, destination.bytes_to_add(size), "the model", _OTHER_OUTPUT)]
    if projector and not (folder / projector.name).exists():
        claims.append(Claim(folder, projector.layout.size, "the projector", _OTHER_OUTPUT))
    return claims

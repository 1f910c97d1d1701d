"""What a run that writes a model claims of the machine's disks."""

from pathlib import Path

from ggufsmith.base.disks import Claim
from ggufsmith.base.machine import cache_root
from ggufsmith.export.writer import Destination
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.projector import Projector

_OTHER_OUTPUT = "write to another disk with -o"


def download_claims(source: WeightSource) -> list[Claim]:
    """The claim of a Hub model's weights that are not downloaded yet, if there are any."""
    size = source.bytes_to_download()
    if not size:
        return []
    from huggingface_hub.constants import HF_HUB_CACHE

    return [Claim(Path(HF_HUB_CACHE), size, "the download", "set HF_HOME to a folder on another disk")]


def scratch_claim(size: int) -> Claim:
    return Claim(cache_root(), size, "scratch files", "set GGUFSMITH_CACHE to a folder on another disk")


def file_claims(
    source: WeightSource, destination: Destination, size: int, projector: Projector | None
) -> list[Claim]:
    """The claims of the download, the model's `size` and the projector, but for what is there already."""
    folder = destination.path.parent
    claims = download_claims(source)
    claims.append(Claim(folder, destination.bytes_to_add(size), "the model", _OTHER_OUTPUT))
    if projector and not (folder / projector.name).exists():
        claims.append(Claim(folder, projector.layout.size, "the projector", _OTHER_OUTPUT))
    return claims

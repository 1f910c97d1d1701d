"""Brings back from the Hub a file that was deleted after its upload, when a step needs it again."""

from functools import partial
from pathlib import Path

from ggufsmith.base.digests import file_digest, move
from ggufsmith.base.errors import DownloadError, InputError
from ggufsmith.base.progress import log, progress_is_shown
from ggufsmith.base.waiting import interruptibly
from ggufsmith.batch.products import Product
from ggufsmith.convert.hub import explain_failure, hub_bars


def _download(product: Product, repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    receipt = product.receipt()
    log.info(f"downloading {name} from {repo}")
    try:
        with hub_bars(progress_is_shown()):
            path = Path(
                interruptibly(partial(hf_hub_download, repo, name, local_dir=product.work / receipt["key"]))
            )
    except Exception as error:  # the HTTP client differs between versions, and so do its errors
        cause, _ = explain_failure(error)
        raise DownloadError(f"cannot download {name} from {repo}: {cause}", "Run the job again.") from error
    if file_digest(path) != receipt["files"][name]:
        path.unlink()
        raise DownloadError(f"{name} in {repo} is not the file that the job made", "Run the job again.")
    return path


def local_copies(product: Product, repo: str, *, only_first: bool = False) -> list[Path]:
    """A product's shards, in one folder of this machine."""
    shards = product.shards()[: 1 if only_first else None]
    if not shards:
        raise InputError(f"a file of {product.work.name} was changed during the run", "Run the job again.")
    shards = [path if path.exists() else _download(product, repo, path.name) for path in shards]
    together = [shards[0].with_name(path.name) for path in shards]
    for path, target in zip(shards, together, strict=True):  # a run may have been killed between moving two
        if path != target:
            move(path, target)
    return together

"""Models on the Hugging Face Hub. Only the files that conversion reads are downloaded."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import progress_is_shown
from ggufsmith.base.waiting import interruptibly

_CONFIGS = "config.json", "adapter_config.json"


@contextmanager
def _hub_bars(shown: bool) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with ExitStack() as stack:
        if not shown and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


def _explained(error: BaseException) -> tuple[str, str]:
    """Why a request failed, and what to do. The library wraps the first failure in one about its cache."""
    from huggingface_hub import constants, errors

    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    local = "or give the folder of a copy on this machine."
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and the cache lacks it", f"Unset that variable, {local}"
    if status := getattr(getattr(error, "response", None), "status_code", None):
        hint = (
            "Run `hf auth login`, with a token that may read it,"
            if status in (401, 403)
            else "Try again later,"
        )
        return f"{constants.ENDPOINT} answers with HTTP status {status}", f"{hint} {local}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return (
            f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}",
            "Fix that, or set HF_HUB_CACHE to another folder.",
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return cause, f"Check the network, and that it reaches {constants.ENDPOINT}, {local}"


@dataclass(frozen=True)
class HubModel:
    id: str
    revision: str | None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.id} is a gated model",
                f"Accept its terms at https://huggingface.co/{self.id}, then run `hf auth login`.",
            ) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self.id} has no revision {self.revision}", "Check --revision.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{self.id} is not a file, a folder or a model on the Hub",
                "Check the spelling. For a private model, run `hf auth login`.",
            ) from error
        except Exception as error:  # the HTTP client differs between versions, and so do its errors
            cause, hint = _explained(error)
            raise InputError(
                f"{self.id} is not a file or a folder, and cannot be fetched from the Hub: {cause}", hint
            ) from error

    def download(self, patterns: Sequence[str], *, large: bool = False) -> Path:
        """The folder of the snapshot, with its config, and those of the files that the model has."""
        from huggingface_hub import snapshot_download

        with self._asking(), _hub_bars(large and progress_is_shown()):
            download = partial(
                snapshot_download, self.id, revision=self.revision, allow_patterns=[*_CONFIGS, *patterns]
            )
            return Path(interruptibly(download))

    @cached_property
    def folder(self) -> Path:
        return self.download(())

    def list_tensors(self) -> dict[str, tuple[str, tuple[int, ...]]] | None:
        """Each tensor's dtype and shape, from the files' headers alone. None without safetensors."""
        from huggingface_hub import errors, get_safetensors_metadata

        with self._asking(), _hub_bars(False):
            try:
                files = get_safetensors_metadata(self.id, revision=self.revision).files_metadata
            except errors.NotASafetensorsRepoError:
                return None
        return {
            name: (info.dtype, tuple(info.shape))
            for file in files.values()
            for name, info in file.tensors.items()
        }


def fetch(model: Path | HubModel, files: Sequence[str] = ()) -> Path:
    """A folder with the model's config, and those of the files that it has."""
    return model if isinstance(model, Path) else model.download(files) if files else model.folder


def label_of(model: Path | HubModel) -> str:
    return str(model) if isinstance(model, Path) else model.id

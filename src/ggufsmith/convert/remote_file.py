"""A file on the Hub, read by HTTP ranges through the Hub's client."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import DownloadError
from ggufsmith.convert.hub import explain_failure

_PAUSES = 1, 2, 4, 8, 16  # seconds before each further try, while a connection gives nothing
_STATUSES_TO_RETRY = 408, 429, 500, 502, 503, 504
_TRIES_AFTER_A_STATUS = 12  # the client waits between them for as long as the Hub's rate limit asks
_RESUME = "Run the same command again, which goes on where this run stopped."


@dataclass(frozen=True)
class RemoteFile:
    """The file at `name` in one `commit` of a repository. The Hub's listing gave its `size`."""

    repo: str
    commit: str
    name: str
    size: int
    repo_type: str = "model"

    @property
    def path(self) -> str:
        return f"{self.repo}/{self.name}"

    def changed(self, cause: str) -> DownloadError:
        return DownloadError(
            f"the Hub does not give {self.path} as its commit lists it: {cause}",
            f"A proxy or a mirror may be at fault. {_RESUME}",
        )

    def _request(self, start: int, stop: int) -> AbstractContextManager[Any]:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

        headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        return http_stream_backoff(
            "GET",
            hf_hub_url(self.repo, self.name, repo_type=self.repo_type, revision=self.commit),
            headers=headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            max_retries=_TRIES_AFTER_A_STATUS,
            retry_on_exceptions=(),
            retry_on_status_codes=_STATUSES_TO_RETRY,
        )

    def _check(self, response: Any, start: int, stop: int) -> None:
        """Refuses an answer with another range, or from a file of another size or commit."""
        response.raise_for_status()
        asked = f"bytes {start}-{stop - 1}/{self.size}"
        given = response.headers.get("Content-Range", "the whole file")
        if given != asked:
            raise self.changed(f"it answers with {given}, where {asked} was asked for")
        for answer in (*response.history, response):
            commit = answer.headers.get("X-Repo-Commit", self.commit)
            if commit != self.commit:
                raise self.changed(f"it answers from the commit {commit}, and not from {self.commit}")

    def _one_answer(self, start: int, stop: int) -> Iterator[bytes]:
        with self._request(start, stop) as response:
            self._check(response, start, stop)
            for piece in response.iter_bytes():  # unbuffered, so a dropped connection loses nothing
                start += len(piece)
                if start > stop:
                    raise self.changed("its answer is longer than the range")
                yield piece
        if start < stop:
            raise ConnectionError("its answer ends early")

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """The bytes from start to stop. After a dropped connection, only the rest is asked for."""
        from huggingface_hub import constants

        failures = 0
        while start < stop:
            try:
                for piece in self._one_answer(start, stop):
                    start += len(piece)
                    failures = 0
                    yield piece
            except DownloadError:
                raise
            except Exception as error:  # the HTTP client differs between versions, and so do its errors
                is_final = hasattr(error, "response") or constants.HF_HUB_OFFLINE
                if is_final or failures == len(_PAUSES):
                    cause, hint = explain_failure(error)
                    raise DownloadError(f"cannot read {self.path}: {cause}", f"{hint} {_RESUME}") from error
                time.sleep(_PAUSES[failures])
                failures += 1

    def read(self, offset: int, size: int) -> Bytes:
        return np.frombuffer(b"".join(self.pieces(offset, offset + size)), np.uint8)

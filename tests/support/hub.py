"""A stand-in for the Hub, on loopback, that serves one folder as one model or dataset."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module

COMMIT = "1" * 40


class Traffic(list):
    """The names of the files that were downloaded whole. `ranges` has each range's name, start and stop.

    `fault` is asked about each range, and gives None or what goes wrong with it: "drop" for a connection that
    ends half-way, "limit" for HTTP 429, "flip" for other bytes, "grow" for a longer file, or "whole" for an
    answer that ignores the range. It may also just take its time.
    """

    def __init__(self):
        super().__init__()
        self.ranges = []
        self.fault = lambda name, start, stop: None

    @property
    def ranged_bytes(self):
        return sum(stop - start for _, start, stop in self.ranges)


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if name.endswith((".safetensors", ".gguf")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry


@contextmanager
def serve(folder, repo="org/tiny", *, gated=False, status=None, commit=COMMIT):
    """Yields the address, and its Traffic. A gated model lists its files and gives none. With a `status`,
    that is the answer to everything."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    entries = {name: _entry(name, data) for name, data in files.items()}
    traffic = Traffic()

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content_Length": len(body), "X_Repo_Commit": commit, **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                with suppress(ConnectionError):
                    self.wfile.write(body)

        def reply_with_range(self, name, start, stop):
            data = memoryview(files[name])
            stop = min(stop, len(data))
            fault = traffic.fault(name, start, stop)
            if fault == "limit":
                return self.reply(429, RateLimit='"resolvers";r=0;t=0')
            if fault == "whole":
                return self.reply(200, data)
            body = data[start : (start + stop) // 2 if fault == "drop" else stop]
            if fault != "grow":  # whose body the client does not read
                traffic.ranges.append((name, start, start + len(body)))
            size = len(data) + (fault == "grow")
            body = bytes(body)[::-1] if fault == "flip" else body
            span = f"bytes {start}-{stop - 1}/{size}"
            return self.reply(206, body, Content_Length=stop - start, Content_Range=span)

        def do_GET(self):
            path = self.path.partition("?")[0]
            name = re.sub(r".*/resolve/[^/]+/|.*/", "", path, count=1)
            if status:
                self.reply(status)
            elif f"/{repo}" not in path:
                self.reply(404, X_Error_Code="RepoNotFound")
            elif name == "no-such-revision":
                self.reply(404, X_Error_Code="RevisionNotFound")
            elif "/tree/" in path:
                self.reply(200, json.dumps([*entries.values()]).encode())
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
            elif gated:
                self.reply(401, X_Error_Code="GatedRepo")
            elif name not in files:
                self.reply(404, X_Error_Code="EntryNotFound")
            elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.reply_with_range(name, int(span[1]), int(span[2]) + 1)
            else:
                traffic.extend([name] * (self.command == "GET"))
                etag = entries[name].get("lfs", entries[name])["oid"]
                self.reply(200, files[name], ETag=f'"{etag}"')

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", traffic
        finally:
            server.shutdown()


def point_at(monkeypatch, address, home, token=None):
    """Makes this process and its children ask the stand-in at that address, and keep downloads in `home`.

    The client reads its settings when it is imported, so they are replaced where it has put them.
    """
    from huggingface_hub import constants, hf_api

    from ggufsmith.convert import remote_safetensors

    variables = {"HF_ENDPOINT": address, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_HUB_OFFLINE": 0}
    for name, value in (variables | {"HF_TOKEN": token or "", "HF_HUB_DISABLE_XET": 1}).items():
        monkeypatch.setenv(name, str(value))
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_ASSETS_CACHE": str(home / "assets"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(
        import_module("huggingface_hub.utils._cache_assets"), "HF_ASSETS_CACHE", home / "assets"
    )
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    remote_safetensors._read_header.cache_clear()

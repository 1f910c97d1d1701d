"""A stand-in for the Hub, on loopback, that serves one folder as one model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


def _pointer(data):
    return {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}


@contextmanager
def serve(folder, repo="org/tiny", *, gated=False, status=None):
    """Yields the address, and the list of files that were downloaded whole. A gated model lists its files and
    gives none. With a `status`, that is the answer to everything."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content_Length": len(body), "X_Repo_Commit": COMMIT, **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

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
                tree = [
                    {
                        "type": "file",
                        "path": n,
                        "size": len(d),
                        "oid": hashlib.sha1(d).hexdigest(),
                        **({"lfs": _pointer(d)} if n.endswith(".safetensors") else {}),
                    }
                    for n, d in files.items()
                ]
                self.reply(200, json.dumps(tree).encode())
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
            elif gated:
                self.reply(401, X_Error_Code="GatedRepo")
            elif name not in files:
                self.reply(404, X_Error_Code="EntryNotFound")
            elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.reply(206, files[name][int(span[1]) : int(span[2]) + 1])
            else:
                downloads.extend([name] * (self.command == "GET"))
                self.reply(200, files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()

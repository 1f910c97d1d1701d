"""A stand-in for the Hub, on loopback, that takes uploads."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

TOKEN = "hf_stand_in"


@contextmanager
def receive():
    """Yields its state. `sent` lists the large files that arrived whole, by digest. While `drop` holds for
    the number of those, it closes the connection in the middle of the next."""
    hub = SimpleNamespace(files={}, stored={}, sent=[], commits=[], private=None, drop=lambda count: False)

    def oid(name):
        data = hub.files.get(name)
        if data is None or name.endswith(".gguf"):
            return data and hashlib.sha256(data).hexdigest()
        return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()

    def answer(path, body):
        if path == "/api/repos/create":
            asked = json.loads(body)
            if hub.private is None:
                hub.private = asked.get("private") or asked.get("visibility") == "private"
            return {"url": f"{hub.address}/{asked.get('organization') or 'me'}/{asked['name']}"}
        if "/preupload/" in path:
            modes = {
                x["path"]: "lfs" if x["path"].endswith(".gguf") else "regular"
                for x in json.loads(body)["files"]
            }
            return {
                "files": [
                    {"path": n, "uploadMode": m, "shouldIgnore": False, "oid": oid(n)}
                    for n, m in modes.items()
                ]
            }
        if path.endswith("/objects/batch"):
            return {
                "objects": [
                    x
                    | (
                        {}
                        if x["oid"] in hub.stored
                        else {"actions": {"upload": {"href": f"{hub.address}/{x['oid']}"}}}
                    )
                    for x in json.loads(body)["objects"]
                ]
            }
        if "/commit/" in path:
            _, *added = (json.loads(line)["value"] for line in body.splitlines())
            hub.files |= {
                x["path"]: hub.stored[x["oid"]] if "oid" in x else base64.b64decode(x["content"])
                for x in added
            }
            hub.commits.append([x["path"] for x in added])
            return {"commitUrl": f"{hub.address}/me/repo/commit/{'1' * 40}", "commitOid": "1" * 40}
        return {"id": "me/repo", "sha": "1" * 40, "private": hub.private, "errors": [], "warnings": []}

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, content):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Authorization") == f"Bearer {TOKEN}":
                self.reply(200, answer(self.path.partition("?")[0], body))
            else:
                self.reply(401, {"error": "Invalid credentials"})

        do_GET = do_POST

        def do_PUT(self):
            size = int(self.headers["Content-Length"])
            if hub.drop(len(hub.sent)):
                self.rfile.read(size // 2)
                return
            hub.stored[self.path[1:]] = self.rfile.read(size)
            hub.sent.append(self.path[1:])
            self.reply(200, {})

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()

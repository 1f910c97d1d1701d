"""A stand-in for the Hub, on loopback, that takes uploads to one repository."""

import base64
import hashlib
import json
import re
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import yaml

TOKEN = "hf_stand_in"
READ_ONLY_TOKEN = "hf_read_only"
STORAGE_FULL = "Private repository storage limit reached, please upgrade your plan"

_RULES = {
    "license": r"apache-2\.0|cc-by-4\.0|mit|other",
    "license_name": r"[a-z0-9.-]+",
    "language": r"[a-z]{2,3}|code|multilingual",
}


def _faults(card):
    """What the Hub would refuse in a card's front matter."""
    block = re.match(r"(?s)---\n(.*?)\n---", card)
    fields = yaml.safe_load(block[1]) if block else {}
    for key, pattern in _RULES.items():
        given = fields.get(key, [])
        for value in given if isinstance(given, list) else [given]:
            if not re.fullmatch(pattern, value):
                yield {"message": f'"{key}" with value "{value}" is not valid'}


@contextmanager
def receive():
    """Yields its state.

    `private` is None until the repository is made. `sent` lists the large files that arrived whole, by
    digest. While `drop` holds for the number of those, it closes the connection in the middle of the next.
    `fetched` lists the files that were downloaded again. If it is `full`, it takes no large file.
    Requests for org/ models go on to the stand-in at the address `source`, and need the token if
    `source_access` is "private".
    """
    hub = SimpleNamespace(files={}, stored={}, sent=[], commits=[], private=None, drop=lambda count: False)
    hub.fetched = []
    hub.full = False
    hub.source = None
    hub.source_access = "public"

    def refusal(path, body, token):
        """The status and content of an error, if the request is refused."""
        if path == "/api/validate-yaml":
            errors = list(_faults(json.loads(body)["content"]))
            return errors and (400, {"errors": errors})
        if token not in (TOKEN, READ_ONLY_TOKEN):
            return 401, {"error": "Invalid credentials"}
        if token == READ_ONLY_TOKEN and (body or path.endswith("/auth-check/write")):
            return 403, {"error": "This token is read-only"}
        if hub.full and path.endswith("/objects/batch"):
            return 403, {"error": STORAGE_FULL}
        if hub.private is None and path.startswith("/api/models/"):
            return 404, {"error": "Repository not found"}
        return None

    def oid(name):
        data = hub.files.get(name)
        if data is None or name.endswith(".gguf"):
            return data and hashlib.sha256(data).hexdigest()
        return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()

    def listed(name):
        entry = {"type": "file", "path": name, "size": len(hub.files[name]), "oid": oid(name)}
        pointer = {"oid": oid(name), "size": entry["size"], "pointerSize": 134}
        return entry | ({"lfs": pointer} if name.endswith(".gguf") else {})

    def answer(path, body):
        if path == "/api/whoami-v2":
            return {"name": "me"}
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
        if "/tree/" in path:
            return [listed(name) for name in hub.files]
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
            body = json.dumps(content).encode()
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(body)

        def serve_source(self):
            if hub.source_access == "private" and "Authorization" not in self.headers:
                return self.reply(401, {"error": "Invalid username or password."})
            if hub.source_access == "gated" and self.path == "/api/models/org/tiny":
                return self.reply(200, {"id": "org/tiny", "sha": "1" * 40, "gated": "manual"})
            with closing(HTTPConnection(hub.source.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path, headers=dict(self.headers))
                response = connection.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(response.read())

        def serve_file(self, name):
            self.send_response(200)
            self.send_header("Content-Length", str(len(hub.files[name])))
            self.send_header("ETag", f'"{oid(name)}"')
            self.send_header("X-Repo-Commit", "1" * 40)
            self.end_headers()
            if self.command == "GET":
                hub.fetched.append(name)
                self.wfile.write(hub.files[name])

        def do_POST(self):
            if "/org/" in self.path:
                return self.serve_source()
            path = self.path.partition("?")[0]
            if "/resolve/" in path:
                return self.serve_file(path.rpartition("/")[2])
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            return self.reply(*refusal(path, body, token) or (200, answer(path, body)))

        do_GET = do_HEAD = do_POST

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

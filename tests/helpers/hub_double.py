"""This test double is enough of the Hugging Face Hub for the real client to upload over LFS and to download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from ruamel.yaml import YAML

TOKEN = "hf_onlyForTheDouble"
OWNER = "me"


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append((self.command, path, body))
        if hub.drop and hub.drop in path:
            return  # the connection closes with no reply
        status, content, *headers = self.route(hub, path, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers[0] if headers else {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, hub, path, body):
        is_owner = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "PUT":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if path == "/api/validate-yaml":
            YAML(typ="safe").load(json.loads(body)["content"].split("---\n")[1])
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            if not is_owner or asked["organization"] != OWNER:
                return 403 if is_owner else 401, {"error": "You may not write here."}
            prefix = "datasets/" if asked.get("type") == "dataset" else ""
            name = f"{prefix}{OWNER}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(name, SimpleNamespace(private=asked["visibility"] == "private", files={}))
            return status, {"url": f"{hub.address}/{name}"}
        found = re.fullmatch(
            r"(?:/api)?(?:/models)?/((?:datasets/)?[^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/?[^/]*/?(.*))?", path
        )
        name, action, rest = found.groups() if found else (None, None, None)
        repo = hub.repos.get(name)
        if not repo or (repo.private and not is_owner):
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        commit = commit_of(repo.files)
        if action == "preupload":
            modes = {True: "regular", False: "lfs"}
            files = [file["path"] for file in json.loads(body)["files"]]
            listed = [
                {"path": f, "uploadMode": modes[f.endswith(("json", "md"))], "shouldIgnore": False} for f in files
            ]
            return 200, {"files": listed}
        if action == "info":  # LFS's batch
            upload = {"actions": {"upload": {"href": f"{hub.address}/blob"}}}
            return 200, {"objects": [each | upload for each in json.loads(body)["objects"]]}
        if action == "commit":
            for line in map(json.loads, body.splitlines()):
                value = line["value"]
                if line["key"] == "deletedFile":
                    del repo.files[value["path"]]
                elif line["key"] != "header":
                    is_large = line["key"] == "lfsFile"
                    repo.files[value["path"]] = (
                        hub.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
                    )
            return 200, {"commitUrl": f"{hub.address}/{name}/commit/0", "commitOid": commit_of(repo.files)}
        if action == "resolve":
            if rest not in repo.files:
                return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return 200, repo.files[rest], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(repo.files[rest]).hexdigest()}
        if action == "tree":
            files = repo.files.items() if not rest else ()
            return 200, [{"type": "file", "path": file, "size": len(content), "oid": "0"} for file, content in files]
        siblings = [{"rfilename": file} for file in repo.files]
        return 200, {"id": name, "sha": commit, "private": repo.private, "siblings": siblings}


@contextmanager
def serving():
    """Serve on loopback, and yield the state. While its `drop` is set, requests whose path holds that text are cut."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        server.hub = SimpleNamespace(address=address, repos={}, blobs={}, received=[], drop=None)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server.hub
        server.shutdown()

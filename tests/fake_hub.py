"""A Hugging Face Hub on loopback, complete enough for the real client and for `load_dataset`.

with FakeHub() as hub:
    hub.put("org/name", {"README.md": b"..."}, kind="models")
    subprocess.run(..., env=os.environ | hub.environment(home))   # or hub.connect(monkeypatch, home)
"""

import base64
import hashlib
import json
import re
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

TOKEN = "hf_fake_write_token"
CUT = "cut"
"""A fault: the connection closes with no reply."""

_REPO = r"(?P<kind>datasets|models)/(?P<name>[^/]+/[^/]+)"
_FILE = r"(?:(?P<kind>datasets)/)?(?P<name>[^/]+/[^/]+)"


def allow_only_loopback(monkeypatch):
    """Fail a test before it can look up, and so reach, any other host."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a call tried to leave loopback, for {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _is_large(path):
    return path.endswith((".parquet", ".safetensors"))


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": _blob_id(content)}
    if _is_large(path):
        digest = hashlib.sha256(content).hexdigest()
        entry["oid"] = _blob_id(digest.encode())
        entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
    return entry


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=dict)
    """Files by commit, oldest first."""
    tags: dict = field(default_factory=dict)

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        name = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[name] = files
        return name


class _Refusal(Exception):
    def __init__(self, status, code=None):
        self.status, self.code = status, code


class FakeHub:
    def __init__(self):
        self.repositories = {}
        """By (kind, name)."""
        self.uploads = {}
        self.requests = []
        self.faults = {}
        """For a pattern found in "METHOD /path": an HTTP status, CUT, or a function to call first."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def dataset(self, name):
        return self.repositories.get(("datasets", name))

    def put(self, name, files, *, kind="datasets", private=False):
        """Commit files directly, creating the repository if need be."""
        repository = self.repositories.setdefault((kind, name), Repository(private))
        return repository.commit({**(repository.files if repository.commits else {}), **files})

    def environment(self, home):
        """For a subprocess, which should also set `datasets.config.USE_PARQUET_EXPORT = False`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def connect(self, monkeypatch, home):
        """Point this process here. The libraries read the environment only when they are imported."""
        import datasets
        from huggingface_hub import constants, hf_api

        allow_only_loopback(monkeypatch)
        for name, value in self.environment(home).items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        for name, value in {
            "HF_ENDPOINT": self.url,
            "HF_DATASETS_CACHE": home / "datasets",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(datasets.config, name, value)


class _Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("POST /api/validate-yaml", "validate"),
        ("POST /api/repos/create", "create"),
        ("DELETE /api/repos/delete", "delete"),
        (rf"POST /api/{_REPO}/preupload/[^/]+", "preupload"),
        (rf"POST /{_FILE}\.git/info/lfs/objects/batch", "batch"),
        (r"PUT /upload/(?P<digest>\w+)", "upload"),
        (rf"POST /api/{_REPO}/commit/main", "commit"),
        (rf"POST /api/{_REPO}/tag/(?P<revision>[^/]+)", "tag"),
        (rf"GET /api/{_REPO}/refs", "refs"),
        (rf"GET /api/{_REPO}(?:/revision/(?P<revision>[^/]+))?", "info"),
        (rf"GET /api/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", "tree"),
        (rf"(?:GET|HEAD) /{_FILE}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
    )

    def log_message(self, *_):
        pass

    def handle_request(self):
        self.hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        line = f"{self.command} {urlsplit(self.path).path}"
        self.hub.requests.append(line)
        try:
            for pattern, fault in list(self.hub.faults.items()):
                if not re.search(pattern, line):
                    continue
                if fault == CUT:
                    return
                if not callable(fault):
                    raise _Refusal(fault)
                fault()
            if self.command in ("POST", "DELETE") and not self.signed_in():
                raise _Refusal(401)
            for pattern, name in self.ROUTES:
                if match := re.fullmatch(pattern, line):
                    getattr(self, name)(**{k: unquote(v) for k, v in match.groupdict().items() if v})
                    return
            raise _Refusal(404)
        except _Refusal as refusal:
            headers = {"X-Error-Code": refusal.code} if refusal.code else {}
            self.reply({"error": refusal.code or "refused"}, refusal.status, headers)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

    def signed_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def find(self, kind, name, revision="main"):
        repository = self.hub.repositories.get((kind, name))
        if repository is None or (repository.private and not self.signed_in()):
            raise _Refusal(404, "RepoNotFound")
        commit = repository.head if revision == "main" else repository.tags.get(revision, revision)
        if commit not in repository.commits:
            raise _Refusal(404, "RevisionNotFound")
        return repository, commit

    def named(self):
        request = json.loads(self.body)
        return request.get("type", "model") + "s", f"{request['organization']}/{request['name']}"

    def validate(self):
        self.reply({"errors": [], "warnings": []})

    def create(self):
        kind, name = self.named()
        url = {"url": f"{self.hub.url}/{kind}/{name}"}
        if (kind, name) in self.hub.repositories:
            self.reply(url, 409)
            return
        private = json.loads(self.body).get("visibility") == "private"
        self.hub.put(name, {".gitattributes": b"*.parquet filter=lfs\n"}, kind=kind, private=private)
        self.reply(url)

    def delete(self):
        del self.hub.repositories[self.named()]
        self.reply({})

    def preupload(self, kind, name):
        self.find(kind, name)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if _is_large(path) else "regular" for path in paths}
        self.reply({"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]})

    def batch(self, **_):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.hub.url}/upload/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def upload(self, digest):
        self.hub.uploads[digest] = self.body
        self.reply({})

    def commit(self, kind, name):
        repository, head = self.find(kind, name)
        files = dict(repository.files)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", head) != head:
                raise _Refusal(412)
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.hub.uploads[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        commit = repository.commit(files)
        self.reply({"commitOid": commit, "commitUrl": f"{self.hub.url}/{kind}/{name}/commit/{commit}"})

    def tag(self, kind, name, revision):
        repository, commit = self.find(kind, name, revision)
        tag = json.loads(self.body)["tag"]
        if tag in repository.tags:
            raise _Refusal(409)
        repository.tags[tag] = commit
        self.reply({})

    def refs(self, kind, name):
        repository, head = self.find(kind, name)
        tags = [{"name": t, "ref": f"refs/tags/{t}", "targetCommit": c} for t, c in repository.tags.items()]
        branches = [{"name": "main", "ref": "refs/heads/main", "targetCommit": head}]
        self.reply({"branches": branches, "converts": [], "tags": tags})

    def info(self, kind, name, revision="main"):
        repository, commit = self.find(kind, name, revision)
        siblings = [{"rfilename": path} for path in repository.commits[commit]]
        self.reply({"id": name, "sha": commit, "private": repository.private, "siblings": siblings})

    def tree(self, kind, name, revision, folder=""):
        repository, commit = self.find(kind, name, revision)
        entries = {}
        for path, content in repository.commits[commit].items():
            entries[PurePosixPath(path)] = _entry(path, content)
            for parent in PurePosixPath(path).parents[:-1]:
                entries[parent] = {"type": "directory", "path": str(parent), "oid": "0" * 40}
        depth = None if "recursive=true" in self.path.lower() else 1
        listed = [entry for path, entry in entries.items() if PurePosixPath(folder) in path.parents[:depth]]
        if not listed:
            raise _Refusal(404, "EntryNotFound")
        self.reply(listed)

    def resolve(self, name, revision, path, kind="models"):
        repository, commit = self.find(kind, name, revision)
        content = repository.commits[commit].get(path)
        if content is None:
            raise _Refusal(404, "EntryNotFound")
        entry = _entry(path, content)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(content)}"
            self.reply(content[start : end + 1], 206, headers)
        else:
            self.reply(content, 200, headers)

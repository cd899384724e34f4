"""A Hugging Face hub on the loopback address, which the hub's own library talks to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants

REPOSITORY = "org/name"


class Hub(HTTPServer):
    """It has one repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.fetched, self.is_down = {}, [], False

    def publish(self, folder, revision="main"):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.revisions[revision] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    def weights_fetched(self):
        return sorted(name for name in self.fetched if name.endswith((".gguf", ".safetensors")))


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if listing := path.startswith(f"/api/models/{REPOSITORY}"):
            asked, name = path.partition("/revision/")[2] or "main", ""
        else:
            asked, _, name = path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")
        revision = next((each for each in hub.revisions if unquote(asked) in (each, commit_of(each))), None)
        files = hub.revisions.get(revision, {})
        info = {"id": REPOSITORY, "siblings": [{"rfilename": each} for each in files]}
        body = json.dumps(info).encode() if listing else files.get(unquote(name))
        if hub.is_down or revision is None or body is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit_of(revision))
        self.send_header("ETag", hashlib.sha256(name.encode() + body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            hub.fetched += [] if listing else [unquote(name)]
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache, monkeypatch):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        where = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "token": False}
        monkeypatch.setenv("JAXIR_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(**where).model_info)
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **where)
        )
        try:
            yield hub
        finally:
            hub.shutdown()

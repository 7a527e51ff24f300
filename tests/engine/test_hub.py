"""The real client, in a process of its own, before a hub on loopback that serves files and lists none."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }", "LICENSE": b"terms"}
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors", "c": "c.bin"}}).encode()
SINGLE = {"model.safetensors": b"all"}
SHARDED = {"model.safetensors.index.json": INDEX, "model-1.safetensors": b"a", "model-2.safetensors": b"b"}
PLAN_FIRST = "import huggingface_hub; huggingface_hub.hf_hub_download('maker/model', 'config.json')"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path.rpartition("/")[2]) if "/resolve/" in self.path else None
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("Content-Length", len(body or b""))
        if body:
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        elif "/resolve/" in self.path:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_): ...


@pytest.fixture
def download(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
        settings |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}

        def run(files, before="", offline=False):
            server.files = files
            code = f"{before}\nfrom wattline.engine.hub import download; print(download('maker/model'))"
            environment = os.environ | settings | {"HF_HUB_OFFLINE": str(int(offline))}
            return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

        yield run
        server.shutdown()


@pytest.mark.parametrize(("weights", "before"), [(SINGLE, PLAN_FIRST), (SHARDED, "")], ids=["single", "sharded"])
def test_a_checkpoint_comes_whole_and_then_opens_offline(download, weights, before):
    for offline in (False, True):
        done = download(SMALL | weights | {"c.bin": b"pickle"}, before, offline)
        assert done.returncode == 0, done.stderr
        assert {path.name: path.read_bytes() for path in Path(done.stdout.strip()).iterdir()} == SMALL | weights


@pytest.mark.parametrize(("weights", "lacking"), [(SINGLE, "model.safetensors"), (SHARDED, "model-2.safetensors")])
def test_a_part_of_a_checkpoint_is_not_taken_for_the_whole(download, weights, lacking):
    files = {name: body for name, body in (SMALL | weights).items() if name != lacking}
    done = download(files, PLAN_FIRST)
    assert (done.returncode, f"has no {lacking}" in done.stderr) == (1, True)
    assert download(files, offline=True).returncode == 1

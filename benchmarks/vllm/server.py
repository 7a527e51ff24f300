"""One vLLM server with the probe in it, on loopback."""

import json
import os
import shlex
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from models import write_folder

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
TWIN_MEMORY = "--kv-cache-memory-bytes 5368709120 --gpu-memory-utilization 0.02"


class Server:
    def __init__(self, spec, port, scratch, tokenizer, twin=False):
        """A twin compiles the same model beside other servers, so that the real one finds the caches filled."""
        self.spec, self.url = spec, f"http://127.0.0.1:{port}"
        self.name = f"{spec['model']}-{spec['weights']}" + "-plugin" * spec.get("plugin", False)
        self.folder, model = scratch / (self.name + "-twin" * twin), scratch / self.name / "model"
        self.folder.mkdir(exist_ok=True)
        if not model.exists():
            write_folder(model, spec["model"], spec["weights"], tokenizer)
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += ["--host", "127.0.0.1", "--port", str(port), "--load-format", "dummy"]
        command += ["--worker-cls", "probe.ProbedWorker", *shlex.split(spec["flags"])]
        command += shlex.split(TWIN_MEMORY if twin else spec["memory_flags"])
        path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        own = {"PROBE_FOLDER": str(self.folder), "PYTHONPATH": path, "WATTLINE_KERNELS": str(spec.get("plugin", False))}
        own |= {"PROBE_TWIN": "1"} if twin else {}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | ENVIRONMENT | own, stdout=log, stderr=log, start_new_session=True
            )

    def alive(self):
        return self.process.poll() is None

    def waits_at(self, gate):
        return (self.folder / f"at-{gate}").exists()

    def open_gate(self, gate):
        (self.folder / f"go-{gate}").touch()

    def ready(self):
        return "Application startup complete" in self.log()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def call(self, method, *args):
        body = json.dumps({"method": method, "args": args}).encode()
        request = urllib.request.Request(f"{self.url}/collective_rpc", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=20) as reply:
            return json.load(reply)["results"][0]

    @cached_property
    def defaults(self):
        """What every load on this server starts from."""
        return {"sampling": self.spec["sampling"], "max_model_len": self.call("probe_facts")["max_model_len"]}

    def recorded(self):
        self.call("probe_stop")
        return json.loads((self.folder / "probe.json").read_text())

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

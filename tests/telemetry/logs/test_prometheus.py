import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
from fake_machine import wait_until
from made_logs import START_S, read

from wattline.core.errors import UserError
from wattline.telemetry.logs.prometheus_range import fetch_range

SERIES = {"__name__": "DCGM_FI_DEV_GPU_TEMP", "gpu": "3", "Hostname": "n1"}
ANSWER = {
    "status": "success",
    "data": {"resultType": "matrix", "result": [{"metric": SERIES, "values": [[START_S, "60"], [START_S + 15, "62"]]}]},
}


@contextmanager
def serving(body, status=200):
    """A server on loopback that gives one answer, and the forms that were sent to it."""
    forms = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            forms.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()))
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", forms
        finally:
            server.shutdown()


def test_a_range_and_its_saved_answer_read_alike(tmp_path):
    with serving(json.dumps(ANSWER)) as (address, forms):
        fetched = fetch_range(f"http://{address}", 86400, START_S + 15, ('Hostname=n"1',))
    for log in (fetched, read(tmp_path, json.dumps(ANSWER))):
        assert (log.gpus[0].label, list(log.gpus[0].series["temp_c"])) == ("n1 GPU 3", [60, 62])
    assert r',Hostname="n\"1"}' in forms[0]["query"][0]
    assert 86400 / int(forms[0]["step"][0]) < 11_000


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("Unauthorized", 401, "answered 401"),
        ("<html>", 200, "not valid JSON"),
        ("{}", 200, "did not answer as Prometheus"),
        ('{"data": {"resultType": "matrix", "result": []}}', 200, "check --last"),
    ],
)
def test_a_bad_answer_names_its_cause_and_never_the_password(body, status, cause):
    with serving(body, status) as (address, _), pytest.raises(UserError, match=cause) as refusal:
        fetch_range(f"http://ops:hunter2@{address}", 60)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("form", ["ops:hunter2@{}", "http://ops:h@hunter2@{}", "http://{}/?token=hunter2"])
def test_an_odd_address_keeps_its_secret(form):
    with serving("Unauthorized", 401) as (address, _), pytest.raises(UserError) as refusal:
        fetch_range(form.format(address), 60)
    assert "hunter2" not in str(refusal.value)


def test_the_range_that_the_command_asks_for(wattline):
    with serving(json.dumps(ANSWER)) as (address, forms):
        wattline("diagnose", "--prometheus", f"http://{address}", "--last", "6h", "--until", "2026-01-01T02:00+02:00")
    assert [float(forms[0][end][0]) for end in ("start", "end")] == [START_S - 6 * 3600, START_S]


def test_a_server_that_is_down():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot reach"):
            fetch_range(f"http://127.0.0.1:{silent.getsockname()[1]}", 60)


def page_of_ten_minutes(now_s):
    """Three cards under load. Heat slows the second, and the exporter of the third died half-way."""
    lines = []
    for n, time_s in enumerate(range(now_s - 600, now_s, 15)):
        for gpu in range(3 if n < 20 else 2):
            values = {"GPU_TEMP": 88 if gpu == 1 else 60 + n % 3, "POWER_USAGE": 600.5 + n, "GPU_UTIL": 100}
            values["CLOCKS_EVENT_REASONS"] = 0x20 * (gpu == 1)
            labels = f'gpu="{gpu}",UUID="GPU-{gpu}a",Hostname="n{1 + gpu // 2}"'
            lines += [f"DCGM_FI_DEV_{name}{{{labels}}} {value} {time_s}000" for name, value in values.items()]
        lines.append(f'vllm:num_requests_waiting{{Hostname="n1"}} 7 {time_s}000')
    return "\n".join(lines) + "\n"


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs the prometheus program")
def test_a_real_prometheus(tmp_path, wattline):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def diagnosed(*more):
        return wattline("diagnose", "--prometheus", f"http://{address}", "--last", "15m", "--json", *more)

    with serving(page_of_ten_minutes(int(time.time()))) as (exporter, _):
        job = {"job_name": "dcgm", "scrape_interval": "1s", "static_configs": [{"targets": [exporter]}]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        with subprocess.Popen(["prometheus", *options], cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: time.sleep(0.5) or diagnosed().status != 2, 120)
                whole, one_host = diagnosed().json, diagnosed("--match", "Hostname=~n[2-9]").json
            finally:
                server.kill()
    assert [(gpu["label"], gpu["health"], gpu["throttled_by"]) for gpu in whole["gpus"]] == [
        ("n1 GPU 0", "ok", []),
        ("n1 GPU 1", "warn", ["thermal"]),
        ("n2 GPU 2", "unknown", []),
    ]
    assert (whole["gpus"][0]["peak_temp_c"], whole["servers"][0]["readings"]) == (62, {"requests_waiting": 7})
    assert [found["kind"] for gpu in one_host["gpus"] for found in gpu["findings"]] == ["silent"]

"""Measure the vLLM servers of a plan on GPU 0, with a client that shares no code with Wattline.

usage: run.py PLAN.json TOKENIZER_DIR OUT_DIR SECONDS

With `share_card`, all servers load and compile together, and then each wave of them takes its KV cache and captures
its graphs. Without it, twins of them compile together, and then each server has the whole card in turn. One server is
measured at a time, while all others are suspended. Its part of the time that is left follows its `share`. Past that,
a server on a shared card skips its loads, and any other only a cliff's later trials. Every load is written to
OUT_DIR/runs.jsonl as it ends.
"""

import gc
import json
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean
from time import monotonic as now

import card
import client
import psutil
import uvloop
from cliff import next_rate, strain
from server import Server

WARM_UP = [  # reaches the shapes for which Triton compiles on first use
    {"kind": "single", "lengths": [1, 17, 128, 512, 601, 1024, 1501, 2048, 3001, 4096], "repeats": 1},
    {"kind": "closed", "clients": 2, "requests": 2, "input_tokens": 6000, "output_tokens": 4},
    {"kind": "closed", "clients": 200, "requests": 260, "input_tokens": 40, "input_sd": 30, "output_tokens": 8},
    {"kind": "closed", "clients": 6, "requests": 16, "input_tokens": 500, "input_sd": 400, "output_tokens": 6},
]
WAVE_START_S = 40
TWIN_LIMIT_S, TWIN_GRACE_S = 230, 22  # to compile the model, and then the sampler's and the experts' kernels
BEGAN = now()


def say(*words):
    print(f"{now() - BEGAN:6.1f}", *words, flush=True)


@contextmanager
def survive(what):
    """GPU time is scarce: report a failure and go on to the next measurement."""
    try:
        yield
    except Exception as error:
        say(what, "FAILED", repr(error)[:400])


def wait_until(condition, deadline):
    while not condition() and now() < deadline:
        time.sleep(0.2)


def cpu_seconds(processes):
    return {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}


class Bench:
    def __init__(self, plan, out, deadline):
        self.plan, self.out, self.deadline, self.servers = plan, out, deadline, []

    def write(self, name, row):
        with (self.out / name).open("a") as file:
            print(json.dumps(row), file=file)

    def run_load(self, server, load, processes):
        load = server.defaults | load
        requests, run = client.KINDS[load["kind"]](load)
        probed = load.get("probe", True)
        if probed:
            server.call("probe_start", json.dumps(load.get("profile", [])))
        gc.collect()
        before = cpu_seconds(processes)
        with card.Meter() as meter:
            uvloop.run(client.drive(server.url, run, min(self.deadline - now(), load.get("seconds", 0) + 30)))
        spent = {name: round(seconds - before[name], 2) for name, seconds in cpu_seconds(processes).items()}
        row = {"server": server.name, "load": load, "began_s": meter.began_s, "client": requests}
        row |= meter.means() | spent | {"power_trace": meter.samples}
        with survive("probe"):
            row |= server.recorded() if probed else {}
        self.write("runs.jsonl", row)
        ttft, tpot = map(mean, zip(*map(client.latencies_ms, requests), strict=True))
        say(f"  {load['name']}: {meter.seconds:.1f} s, TTFT {ttft:.1f}, TPOT {tpot:.2f}, {row['power_w']:.0f} W")
        return requests

    def find_cliff(self, server, search, processes, until):
        trials = []
        with survive("cliff"):
            # It takes two trials to show anything, whatever this server's part of the time.
            while (rate := next_rate(search, trials)) and now() + search["seconds"] < (
                until if len(trials) > 1 else self.deadline
            ):
                load = search | {"kind": "steady", "name": f"cliff-{len(trials)}", "rate": rate}
                trials.append((rate, strain(search, map(client.latencies_ms, self.run_load(server, load, processes)))))
                say(f"  {rate} requests/s: strain {trials[-1][1]:.3f}")
        self.write("cliffs.jsonl", {"server": server.name, "search": search, "trials": trials})

    def sweep(self, server, load):
        """`wattline verify --sweep`, as a user runs it. Ctrl-C makes it report the trials so far."""
        command = [sys.executable, "-m", "wattline", "verify", load["plan"], "--url", f"{server.url}/v1", "--sweep"]
        command += [*shlex.split(load["flags"]), "--out", str(self.out / "sweep")]
        seconds = str(int(min(load["seconds"], self.deadline - now())))
        with (self.out / "sweep.log").open("w") as log:
            stopped = ["timeout", "--foreground", "--signal=INT", "--kill-after=15", seconds, *command]
            say("  sweep exited with", subprocess.run(stopped, stdout=log, stderr=log, check=False).returncode)

    def measure(self, server, until):
        facts = server.call("probe_facts")
        processes = {
            "front_cpu_s": psutil.Process(server.process.pid),
            "core_cpu_s": psutil.Process(facts.pop("pid")),
            "client_cpu_s": psutil.Process(),
        }
        spec = {key: value for key, value in server.spec.items() if key != "loads"}
        self.write("servers.jsonl", {"server": server.name} | spec | card.describe() | facts)
        sweep_s = self.plan["loads"]["sweep"]["seconds"] if "sweep" in server.spec["loads"] else 0
        for name, changes in server.spec["loads"].items():
            load = {"name": name} | self.plan["loads"][name] | changes
            grace_s = 15 if "profile" in load else 0  # profiles come last, because the profiler slows later launches
            last_s = until + grace_s if self.plan["share_card"] else self.deadline
            if now() > min(last_s, self.deadline - 2) or not server.alive():
                say("  skipped", name)
                continue
            with survive(name):
                if load["kind"] == "cliff":
                    self.find_cliff(server, load, processes, until - sweep_s)
                elif load["kind"] == "sweep":
                    self.sweep(server, load)
                else:
                    self.run_load(server, load, processes)

    def warm_up(self, server, deadline):
        wait_until(lambda: server.ready() or not server.alive(), deadline)
        if not server.ready():
            return False
        say(server.name, f"is ready; {card.used_gib():.0f} GiB in use")
        time.sleep(0.5)
        with survive(f"loading the head of {server.name}"):
            server.call("probe_load_head")
        with survive(f"warm-up of {server.name}"):
            server.call("probe_start")
            for load in WARM_UP:
                _, run = client.KINDS[load["kind"]](server.defaults | load)
                uvloop.run(client.drive(server.url, run, 45))
            server.call("probe_stop")
        return True

    def run_wave(self, wave, last):
        """Returns the servers that are still starting, for a later wave."""
        for server in wave:
            server.open_gate("cache")
        deadline = min(self.deadline - 20, now() + (600 if last else self.plan["start_limit_s"]))
        with ThreadPoolExecutor(len(wave)) as pool:
            ready = list(pool.map(lambda server: self.warm_up(server, deadline), wave))
        for server in self.servers:
            server.signal(signal.SIGSTOP)
        for server in [server for server, is_ready in zip(wave, ready, strict=True) if is_ready]:
            left = [other for other in self.servers if other.alive()]
            later_waves = {other.spec["wave"] for other in left if other not in wave}
            seconds = self.deadline - now() - WAVE_START_S * len(later_waves)
            seconds *= server.spec["share"] / max(1, sum(other.spec["share"] for other in left))
            say(server.name, f"has {seconds:.0f} s")
            server.signal(signal.SIGCONT)
            with survive(server.name):
                self.measure(server, min(self.deadline - 2, now() + seconds))
            self.retire(server)
        for server in self.servers:
            server.signal(signal.SIGCONT)
        return [server for server in wave if server.alive()]

    def retire(self, server):
        used = card.used_gib()
        server.stop()
        wait_until(lambda: card.used_gib() < used - 1, now() + 2)
        time.sleep(0.5)

    def time_gemms(self):
        """The card is free while the servers import."""
        command = [sys.executable, str(Path(__file__).with_name("gemms.py")), str(self.out / "gemms.jsonl")]
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, timeout=self.plan["gemms_s"], check=False)
        say("timed the GEMMs")

    def run(self, tokenizer, scratch):
        for port, spec in enumerate(self.plan["servers"], 8301):
            self.servers.append(Server(spec, port, scratch, tokenizer))
        if self.plan["gemms_s"]:
            self.time_gemms()
        if self.plan["share_card"]:
            self.run_together()
        else:
            self.compile_in_twins(tokenizer, scratch)
            self.run_in_turn()

    def compile_in_twins(self, tokenizer, scratch):
        specs = enumerate(self.plan["servers"], 8401)
        twins = [Server(spec, port, scratch, tokenizer, twin=True) for port, spec in specs]
        try:
            for twin in twins:
                twin.open_gate("weights")
                twin.open_gate("cache")
            wait_until(lambda: all(t.waits_at("cache") or not t.alive() for t in twins), now() + TWIN_LIMIT_S)
            say("twins compiled:", *(twin.name for twin in twins if twin.waits_at("cache")))
            wait_until(lambda: all(t.waits_at("serving") or not t.alive() for t in twins), now() + TWIN_GRACE_S)
        finally:
            for twin in twins:
                self.keep_log(twin)

    def keep_log(self, server):
        server.stop()
        lines = [f"{server.folder.name} {line}\n" for line in server.log().splitlines() if '"POST /' not in line]
        with (self.out / "servers.log").open("a") as log:
            log.writelines(lines)

    def run_in_turn(self):
        for server in self.servers:
            wait_until(lambda: card.used_gib() < 2, now() + 10)  # vLLM sizes its cache from the memory that is free
            server.open_gate("weights")
            self.run_wave([server], last=False)
            server.stop()

    def run_together(self):
        for server in self.servers:
            server.open_gate("weights")
        late, numbers = [], sorted({server.spec["wave"] for server in self.servers})
        first = [server for server in self.servers if server.spec["wave"] == numbers[0]]
        wait_until(lambda: all(s.waits_at("cache") or not s.alive() for s in first), self.deadline - 60)
        say("compiled:", *(server.name for server in self.servers if server.waits_at("cache")))
        for number in numbers:
            late = self.run_wave(late + [s for s in self.servers if s.spec["wave"] == number], last=False)
        if late:
            self.run_wave(late, last=True)


def main(plan, tokenizer, out, seconds):
    Path(out).mkdir(parents=True, exist_ok=True)
    bench = Bench(json.loads(Path(plan).read_text()), Path(out), BEGAN + float(seconds))
    gc.disable()  # a collection in the client would count as the server's latency
    try:
        bench.run(Path(tokenizer), Path(tempfile.mkdtemp(prefix="vllm-bench-")))
    finally:
        for server in bench.servers:
            bench.keep_log(server)
        say("done")


if __name__ == "__main__":
    main(*sys.argv[1:])

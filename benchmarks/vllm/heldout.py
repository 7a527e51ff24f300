"""Predict the servers of heldout.json before they are run, and score those predictions afterwards.

usage: heldout.py freeze GPU OUT_DIR     writes OUT_DIR/GPU.json, a plan for run.py that holds every prediction
       heldout.py score RESULTS_DIR      compares that file, kept in the results, with what was measured
"""

import csv
import json
import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from client import arrivals_s, lengths
from cliff import cliff_rate, strain
from models import config
from msgspec.structs import replace

import wattline
from wattline.operate.verify.sweep import crossing
from wattline.passport.datasheets import product_of
from wattline.serving.calibration.coefficients import coefficients
from wattline.serving.calibration.replay import FIGURES, MeasuredRun, log_errors, passport_of
from wattline.serving.sim.build import build_replica, typical_lengths
from wattline.serving.sim.simulate import Fleet, Pool, simulate
from wattline.workload.traffic import Traffic

QUESTION = {"input_tokens": "1000+-600", "output_tokens": "250+-150", "ttft": "1s", "tpot": "40ms"}
SEEDS = 40


def traffic_of(load):
    closed = load["kind"] == "closed"
    times_s = np.zeros(load["requests"]) if closed else np.array(arrivals_s(load))
    inputs, outputs = np.array(lengths(load, len(times_s))).T
    return Traffic(times_s - times_s[0], inputs, outputs, concurrency=load["clients"] if closed else None)


def trial_strain(replica, search, rate):
    """Of a simulated trial, cut off as the client's `steady_loop` is."""
    traffic = traffic_of(load := search | {"rate": rate})
    served = simulate(Fleet(Pool(replica)), traffic)
    ended_s = arrivals_s(load)[0] + traffic.arrival_s + served.total_s
    kept = (search["lead_s"] < ended_s) & (ended_s < search["seconds"])
    return strain(search, zip(1e3 * served.ttft_s[kept], 1e3 * served.tpot_s[kept], strict=True))


def fair_seed(replica, search):
    """The arrivals on which simulated trials come nearest to the cliff of an hour's traffic, and that cliff.

    A trial is too short for chance to average out, and on most arrivals it is too kind.
    """

    def holds(search, rate):
        return trial_strain(replica, search, rate) <= 1

    def short_cliff(seed):
        rates = [lasting / 1.05, lasting * 1.05]
        return [trial_strain(replica, search | {"seed": seed}, rate) for rate in rates]

    hour = search | {"seconds": 3600, "lead_s": 60}
    lasting = crossing(partial(holds, hour), search["predicted_rate"], False) * 1.01  # the middle of its bracket
    wanted = [trial_strain(replica, hour, rate) for rate in (lasting / 1.05, lasting * 1.05)]
    misses = [np.abs(np.log(np.divide(short_cliff(seed), wanted))).max() for seed in range(SEEDS)]
    seed = int(np.argmin(misses))
    found = [crossing(partial(holds, search | {"seed": each}), lasting, False) * 1.01 for each in range(SEEDS)]
    figures = {"hour_rate": lasting, "trial_rate": found[seed], "usual_trial_rate": median(found)}
    return {"seed": seed} | {name: round(rate, 2) for name, rate in figures.items()}


def freeze_server(server, loads, gpu, out):
    name = f"{server['model']}-{server['weights']}"
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, server["model"])).mkdir()
        (folder / "config.json").write_text(json.dumps(config(server["model"], server["weights"])))
        fixed = {"gpu": gpu, "tp": 1, "pp": 1, "engine_version": "0.26.0", "charts": False}
        plan = wattline.plan_serving(
            str(folder), rate=server["planned_rate"], **QUESTION, **fixed, out=out / gpu / name
        )
    if plan.best.gpus != 1:
        sys.exit(f"{name} needs {plan.best.gpus} of {gpu}; lower its planned_rate")
    server["flags"] = shlex.join(shlex.split(plan.launch[-1])[3:])
    model, setup, cliff = plan.model, plan.best.setup, plan.cliff.rate_per_s
    for load, own in server["loads"].items():
        load = loads[load] | own
        if load["kind"] == "sweep":
            own["plan"] = str(Path(gpu, name))
        elif load["kind"] == "cliff":
            own |= {"predicted_rate": round(cliff.value, 2), "cautious_rate": round(cliff.low, 2)}
            typical = typical_lengths(traffic_of(load | {"rate": 100}), setup.max_length)
            own |= fair_seed(build_replica(model, passport_of(gpu).card, setup, typical), load | own)
        else:
            run = replace(MeasuredRun(model, gpu, setup, traffic_of(load), 1.0, 1.0, 1.0), random_weights=True)
            own["predicted"] = dict(zip(FIGURES, np.exp(log_errors([run], coefficients())[0]).round(2), strict=True))


def freeze(gpu, out):
    plan = json.loads(Path(__file__).with_name("heldout.json").read_text())
    for server in plan["servers"]:
        freeze_server(server, plan["loads"], gpu, Path(out))
    Path(out, f"{gpu}.json").write_text(json.dumps(plan).replace('}, "c', '},\n"c').replace('{"model"', '\n{"model"'))


def score(results):
    def lines(name):
        return [json.loads(line) for line in Path(results, name).read_text().splitlines()]

    plan = json.loads(Path(results, f"{product_of(lines('servers.jsonl')[0]['gpu'])}.json").read_text())
    with Path(results, "loads.csv").open() as file:
        measured = {(row["server"], row["load"]): row for row in csv.DictReader(file)}
    trials, everything = {line["server"]: line["trials"] for line in lines("cliffs.jsonl")}, []
    print(
        "| Server | TPOT | TTFT | Power | Cliff planned | With the margin | Measured | Trials |",
        "|---" * 8 + "|",
        sep="\n",
    )
    for server in plan["servers"]:
        name, cliff = f"{server['model']}-{server['weights']}", server["loads"]["cliff"]
        errors = [
            [own["predicted"][figure] / float(measured[name, load][figure]) - 1 for figure in FIGURES]
            for load, own in server["loads"].items()
            if "predicted" in own and (name, load) in measured
        ]
        everything += errors
        tried = trials.get(name, [])
        rates = cliff["predicted_rate"], cliff["cautious_rate"], cliff_rate(tried)
        cells = [f"{each:.1%}" for each in np.abs(errors).mean(axis=0)] + [f"{rate or np.nan:.2f}" for rate in rates]
        print(f"| {name} | {' | '.join(cells)} | {', '.join(f'{rate}: {found:.2f}' for rate, found in tried)} |")
    print(f"| All {len(everything)} loads |", *(f"{each:.1%} |" for each in np.abs(everything).mean(axis=0)))


if __name__ == "__main__":
    {"freeze": freeze, "score": score}[sys.argv[1]](*sys.argv[2:])

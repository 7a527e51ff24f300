"""The plug-in's measured gains over stock vLLM beside their aims, and how well Wattline predicts both servers.

usage: plugin.py RESULTS    the folder that tables.py made of runs of plugin*.json; exits 1 if an aim is missed
"""

import csv
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from models import config

import wattline
from wattline.passport.datasheets import DATASHEETS, product_of
from wattline.workload.model import load_model
from wattline.workload.steps import attention_ops, matmul_ops

SIZES = {
    "concurrency": "clients",
    "requests": "requests",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
}
AIMS = {"c1": (1.15, 1.3), "c8": (1.15, 1.3), "c128": (1.05, 1.05), "c8-long": (1.0, 1.0)}  # in FP8, and in W4A16


def case_of(server, load, folder):
    (folder / "config.json").write_text(json.dumps(config(server["model"], server["weights"])))
    case = {"kind": "serve", "model": str(folder), "gpu": server["gpu"], "engine_version": "0.26.0"}
    case["kv"] = "fp8" if "--kv-cache-dtype fp8" in server["flags"] else "bf16"
    return case | {key: int(load[column]) for key, column in SIZES.items()}


def ceiling(case):
    """Tokens a second, by the datasheet's bandwidth for the decode steps or its arithmetic for all, whichever binds."""
    model, sheet = load_model(case["model"]), DATASHEETS[product_of(case["gpu"])]
    clients, _, inputs, outputs = (case[key] for key in SIZES)
    decode = matmul_ops(model, clients, clients, weights=model.weights)
    decode += attention_ops(model, clients, 1, inputs + outputs / 2, packed=True, kv=case["kv"])
    prefill = matmul_ops(model, inputs, 1, weights=model.weights) + attention_ops(
        model, 1, inputs, inputs, packed=False
    )
    step_s, prompt_s = (sum(op.flops / sheet.tflops[op.dtype] for op in ops) / 1e12 for ops in (decode, prefill))
    reading_s = sum(op.bytes for op in decode) / sheet.bandwidth_gb_s / 1e9
    return clients * outputs / max(outputs * reading_s, outputs * step_s + clients * prompt_s)


def tokens_per_s(load):
    return int(load["requests"]) * int(load["output_tokens"]) / float(load["elapsed_s"])


def compared(folder):
    """Each pair holds stock vLLM's figure, and then the plug-in's."""
    servers = {line["server"]: line for line in map(json.loads, (folder / "servers.jsonl").read_text().splitlines())}
    rows = csv.DictReader((folder / "loads.csv").read_text().splitlines())
    loads = {(row["server"], row["load"]): row for row in rows if row["load"] in AIMS}
    for (name, load), stock in loads.items():
        if ours := loads.get((f"{name}-plugin", load)):
            with tempfile.TemporaryDirectory() as model:
                case = case_of(servers[name], stock, Path(model))
                predicted, most = wattline.predict_performance(cases=[case, case | {"plugin": True}]), ceiling(case)
            speeds, watts = zip(*((tokens_per_s(e), float(e["sampled_power_w"])) for e in (stock, ours)), strict=True)
            yield name, load, speeds, watts, predicted, most


def main(folder):
    print("| Server | Load | Tokens a second | Gain | Aim | Predicted | Joules a token | Of the ceiling |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    rows, missed = list(compared(folder)), False
    for name, load, (stock, ours), watts, predicted, most in rows:
        gain, aim = ours / stock, AIMS[load]["w4a16" in name]
        joules, expected = watts[1] / watts[0] / gain, predicted[1].tokens_per_s.value / predicted[0].tokens_per_s.value
        missed |= gain < aim or joules >= 1
        cells = f"{ours:.0f} | {gain:.3f} | {aim} | {expected:.2f} | {joules:.2f} | {ours / most:.0%}"
        print(f"| {name} | {load} | {cells} |")
    print()
    for side, label in enumerate(("Stock vLLM", "The plug-in")):
        found = [(speeds[side], watts[side], predicted[side]) for _, _, speeds, watts, predicted, _ in rows]
        errors = [abs(each.tokens_per_s.value / speed - 1) for speed, _, each in found]
        inside = sum(each.tokens_per_s.low <= speed <= each.tokens_per_s.high for speed, _, each in found)
        power = fmean(abs(each.power_w.value / watts - 1) for _, watts, each in found)
        print(
            f"{label}: tokens a second are predicted within {fmean(errors):.1%} on average and {max(errors):.0%} at "
            f"worst, {inside} of {len(found)} inside their intervals; power within {power:.1%}."
        )
    sys.exit(missed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

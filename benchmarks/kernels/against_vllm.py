"""Wattline's kernels beside vLLM's, in one run on one GPU: dense GEMMs of six models, block FP8, and layers of experts.

    python -m benchmarks.kernels.against_vllm --out rows.jsonl     measure; exits 1 if a target is missed
    python -m benchmarks.kernels.against_vllm --show rows.jsonl    print the tables of an earlier run
    python -m benchmarks.kernels.against_vllm --warm 0 8           only compile the first of 8 parts of what runs

All get the same lifelike values, quantize their own inputs, and are checked against the unquantized result. Calls are
replayed in a CUDA graph, with weights that L2 does not hold and an ordinary kernel between them, less its time.
DeepGEMM compiles for five minutes of one core, and the driver needs over a minute for Marlin's experts: warm first.
"""

import argparse
import copy
import functools
import itertools
import json
import math
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from benchmarks.kernels.matmul import print_table, print_targets
from benchmarks.kernels.shapes import EXPERT_LAYERS, FITTED, UNSEEN
from wattline.kernels.schemes import SCHEMES

OURS, FEW, MANY = "Wattline", (1, 16, 64, 128), (512, 4096)
EXPERT_TOKENS = (1, 8, 32, 128, 512, 4096)
WORST_ERROR = {"w8a8": 0.03, "fp8": 0.06, "fp8_block": 0.06, "w4a16": 0.15}
BYTES = {"w4a16": 0.5 + 2 / 128}  # a weight; the rest have one
PAST_L2_BYTES = 500e6
# At the power limit the clock swings once a second, and a run's second half counts. On so tall a weight, our quicker
# quantization of the inputs gains least.
SUSTAINED_S, SUSTAINED, SUSTAINED_LAYER = 2, (4096, 35840, 5120), "Phi-4"


def jobs():
    """What nothing was fitted to comes first. DeepGEMM compiles for each shape, so block FP8 has only those."""
    for model, shapes in UNSEEN.items():
        yield from ((dense, model, scheme, *shape) for shape in shapes for scheme in WORST_ERROR)
    yield from ((experts, model, scheme) for model in EXPERT_LAYERS for scheme in ("fp8", "fp8_block", "w4a16"))
    for model, shapes in FITTED.items():
        yield from ((dense, model, scheme, *shape) for shape in shapes for scheme in SCHEMES)
    yield from ((layer, SUSTAINED_LAYER, scheme) for scheme in SCHEMES)


def lifelike(*size):
    import torch

    return torch.randn(size, device="cuda", dtype=torch.bfloat16)


def check(name, found, exact, worst):
    if not (found - exact).float().norm() < worst * exact.float().norm():
        raise ValueError(f"{name} computed a wrong result of shape {tuple(found.shape)}")


class Clock:
    def __init__(self):
        from wattline.kernels.timing import BurstTimer
        from wattline.measure.sustain import card_of

        self.timer, self.card, self.other = BurstTimer(), card_of(), lifelike(1024)
        self.other_s = self.timer(self.other.neg_, 40)

    def burst_us(self, step, calls, long):
        time.sleep(0.02 * long)  # nobody inherits the clock that the one before left
        return (self.timer(lambda: (self.other.neg_(), step()), calls, replays=3) - self.other_s) * 1e6

    def sustained(self, step):
        from wattline.measure.sustain import sustain

        held = sustain(self.timer.capture(step, 4).replay, SUSTAINED_S, card=self.card, graph=False)
        time.sleep(0.5)  # or the next burst would find the clock still low
        return {"sustained_us": held.time_s / 4 * 1e6, "power_w": held.power_w}


def dense(clock, model, scheme, n, k):
    from benchmarks.kernels.vllm_peers import linears
    from wattline.kernels.timing import rotating

    weight, inputs = 0.02 * lifelike(n, k), [lifelike(m, k) for m in (*FEW, *MANY)]
    count = max(2, min(24, math.ceil(PAST_L2_BYTES / (n * k * BYTES.get(scheme, 1)))))
    entries = [(name, call, [copy.deepcopy(one) for _ in range(count)]) for name, call, one in linears(weight, scheme)]
    for x in inputs:
        m, timed, exact = len(x), [], x[-64:] @ weight.T
        for name, call, copies in entries:
            if name == "Marlin" and m > 512:  # twice Machete's time
                continue
            check(name, call(x, copies[0])[-64:], exact, WORST_ERROR[scheme])
            if clock:
                step = rotating(lambda one, call=call, x=x: call(x, one), copies)
                calls = count * math.ceil(12 / count) if m in FEW else min(count, 8) if m == 512 else 2
                row = {"model": model, "scheme": scheme, "m": m, "n": n, "k": k, "name": name}
                timed.append((row | {"us": clock.burst_us(step, calls, m in MANY)}, step))
        if clock and (m, n, k) == SUSTAINED:
            for row, step in (timed[0], min(timed[1:], key=lambda each: each[0]["us"])):
                row |= clock.sustained(step)
        yield from (row for row, _ in timed)


def layer(clock, model, scheme):
    """A layer's four GEMMs in turn, at the power limit, beside the peer for many tokens."""
    from benchmarks.kernels.vllm_peers import linears

    made = [list(linears(0.02 * lifelike(n, k), scheme))[:2] for n, k in UNSEEN[model]]
    for m in MANY:
        inputs = [lifelike(m, k) for _, k in UNSEEN[model]]
        for entries in zip(*made, strict=True):
            calls = [functools.partial(call, x, one) for (_, call, one), x in zip(entries, inputs, strict=True)]
            held = clock.sustained(lambda calls=calls: [call() for call in calls])
            sizes = {"m": m, "n": sum(n * k for n, k in UNSEEN[model]), "k": 1, "layer": True}  # all its weights
            yield {"model": model, "scheme": scheme, "name": entries[0][0], "us": held["sustained_us"]} | sizes | held


def experts(clock, model, scheme):
    """Routed evenly by chance. Each call has its own routing, so L2 holds little of what it needs."""
    import torch

    from benchmarks.kernels.vllm_peers import expert_layers
    from wattline.kernels.timing import rotating

    count, top, width, inner = EXPERT_LAYERS[model]
    gate, up, down = (lifelike(n, k) / k**0.5 for n, k in ((inner, width), (inner, width), (width, inner)))
    layers = list(expert_layers((gate, up, down), scheme, count, top))
    for m in reversed(EXPERT_TOKENS):  # vLLM's workspace grows no more after the largest
        x, calls = lifelike(m, width), 16 if m <= 8 else 4 if m <= 512 else 2
        routed = [torch.rand(m, count, device="cuda").topk(top) for _ in range(calls)]
        routings = [(shares.softmax(1), ids.int()) for shares, ids in routed]
        exact = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
        hit = sum(len(ids.unique()) for _, ids in routings) / calls
        for name, call in layers:
            check(name, call(x.clone(), *routings[0]), exact, 2 * WORST_ERROR[scheme])
            if clock:
                step = rotating(lambda routing, call=call, x=x: call(x, *routing), routings)
                sizes = {"m": m, "n": 3 * inner, "k": width, "top": top, "experts_read": hit}
                yield {
                    "model": model,
                    "scheme": scheme,
                    "name": name,
                    "us": clock.burst_us(step, calls, m > 128),
                } | sizes


def surviving(job, clock, *arguments):
    """A failure costs its own rows, and the tables then lack them."""
    try:
        yield from list(job(clock, *arguments))
    except Exception:
        print("FAILED", *arguments, traceback.format_exc(), file=sys.stderr)


def measure(out, part):
    import torch

    from benchmarks.kernels.vllm_peers import vllm_settings
    from wattline.kernels import hopper
    from wattline.kernels.variants import GemmProblem

    torch.manual_seed(0)
    with torch.inference_mode(), vllm_settings():
        if part:
            compiled = [job for job in jobs() if job[0] is experts or job[2] == "fp8_block"]
            for job, *arguments in compiled[part[0] :: part[1]]:
                list(surviving(job, None, *arguments))
            return
        dense_jobs = [job[2:] for job in jobs() if job[0] is dense]
        problems = (GemmProblem(scheme, m, n, k) for scheme, n, k in dense_jobs for m in (*FEW, *MANY))
        hopper.compile_ahead(problems, torch.bfloat16, 0)
        clock, gpu = Clock(), torch.cuda.get_device_name()
        with out.open("w", buffering=1) as file:
            for job, *arguments in jobs():
                for row in surviving(job, clock, *arguments):
                    print(json.dumps({"gpu": gpu} | row | {"us": round(row["us"], 2)}), file=file)


def compared(rows, layers=False):
    """Our rows, each with the fastest peer's name, its time over ours, and our share of the datasheet's ceiling."""
    from wattline.passport.datasheets import DATASHEETS, product_of

    by_case, sheet = defaultdict(list), DATASHEETS[product_of(rows[0]["gpu"])]
    for row in (row for row in rows if ("layer" in row) == layers):
        by_case[tuple(row[key] for key in ("model", "scheme", "m", "n", "k"))].append(row)
    for (_, scheme, m, n, k), (ours, *peers) in by_case.items():
        peer, unit = min(peers, key=lambda row: row["us"]), "bf16" if scheme == "w4a16" else "fp8"
        memory_us = BYTES.get(scheme, 1) * n * k * ours.get("experts_read", 1) / sheet.bandwidth_gb_s / 1e3
        compute_us = 2 * m * ours.get("top", 1) * n * k / sheet.tflops[unit] / 1e6
        held = {"sustained_gain": peer["sustained_us"] / ours["sustained_us"]} if "sustained_us" in ours else {}
        share = max(memory_us, compute_us) / ours["us"]
        yield ours | held | {"peer": peer["name"], "gain": peer["us"] / ours["us"], "share": share}


def targets(rows, held_layers):
    def gains(rows, few=None, key="gain"):
        return [row[key] for row in rows if key in row and few in (None, row["m"] <= 128)]

    layers, gemms = ([row for row in rows if ("top" in row) == wanted] for wanted in (True, False))
    block, rest = ([row for row in gemms if (row["scheme"] == "fp8_block") == wanted] for wanted in (True, False))
    reached = [
        ("Dense, M ≤ 128", gains(rest, True), geometric_mean, 1.4),
        ("Dense, M ≥ 512", gains(rest, False), geometric_mean, 1.08),
        ("Dense, M ≥ 512, a layer sustained", gains(held_layers), geometric_mean, 1.08),
        ("Dense, M = 4,096, one shape sustained", gains(rest, key="sustained_gain"), geometric_mean, 1.08),
        ("Dense, the worst shape", gains(rest), min, 0.97),
        ("Block FP8, M ≤ 128", gains(block, True), geometric_mean, 1.25),
        ("Block FP8, M ≥ 512", gains(block, False), geometric_mean, 1.0),
    ]
    for model, (label, few, bound) in itertools.product(EXPERT_LAYERS, [("≤", True, 1.2), (">", False, 1.0)]):
        own = [row for row in layers if row["model"] == model]
        reached.append((f"{model}, {label} 128 tokens", gains(own, few), geometric_mean, bound))
    return [(what, reduce(found), bound, True) for what, found, reduce, bound in reached if found]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def show(path):
    """Prints Markdown, and returns whether every target holds."""
    timings = read(path)
    rows = list(compared(timings))
    print(
        f"{rows[0]['gpu']}. The fastest peer's time over ours: geometric mean (worst), and our share of the ceiling.\n"
    )
    groups = {"Unseen": UNSEEN, "Fitted": FITTED}, {model: [model] for model in EXPERT_LAYERS}
    for group, counts in zip(groups, ((*FEW, *MANY), EXPERT_TOKENS), strict=True):
        lines = []
        for (label, models), scheme in itertools.product(group.items(), WORST_ERROR):
            if own := [row for row in rows if row["model"] in models and row["scheme"] == scheme]:
                cells = [_cell([row for row in own if row["m"] == m]) for m in counts]
                lines.append((f"{label}, `{scheme}`", ", ".join(sorted({row["peer"] for row in own})), *cells))
        print_table(("Tokens", "Fastest peers", *counts), lines)
    return print_targets(targets(rows, list(compared(timings, layers=True))))


def _cell(rows):
    if not rows:
        return ""
    gains = [row["gain"] for row in rows]
    worst = f" ({min(gains):.2f})" if len(gains) > 1 else ""
    return f"{geometric_mean(gains):.2f}{worst}, {geometric_mean(row['share'] for row in rows):.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--out", type=Path)
    what.add_argument("--show", type=Path)
    what.add_argument("--warm", type=int, nargs=2, metavar=("PART", "PARTS"))
    options = parser.parse_args()
    if not options.show:
        measure(options.out, options.warm)
    if not options.warm:
        sys.exit(0 if show(options.show or options.out) else 1)


if __name__ == "__main__":
    main()

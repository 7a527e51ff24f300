"""Times the Hopper kernel's plausible variants on many shapes, for the fit of its cost model.

    python -m benchmarks.kernels.tilings OUT.csv [--seconds 80] [--only dense fp8 ...] [--most-tokens 128]
    python -m benchmarks.kernels.tilings --compile      needs no GPU, and fills the cache of kernels

Each variant is also checked against the first one's result. Rows are written as they come.
"""

import argparse
import csv
import itertools
import math
import random
import time
from pathlib import Path

import torch
from msgspec.structs import asdict, replace

from benchmarks.kernels.shapes import ALSO_FITTED, EXPERT_LAYERS, FITTED
from wattline.kernels import grouped, hopper
from wattline.kernels.cost import Constants, clocks, work_of
from wattline.kernels.inputs import Routing, prepare
from wattline.kernels.packing import pack
from wattline.kernels.records import Activations
from wattline.kernels.rounding import quantize_weight
from wattline.kernels.search import costs_of
from wattline.kernels.timing import BurstTimer
from wattline.kernels.variants import GemmProblem, layout

SCHEMES = ("fp8", "fp8_block", "w4a16")  # w8a8 runs as fp8 does
SMS, FAVOURITES, OTHERS, PAST_L2_BYTES = 132, 10, 9, 250e6
COLUMNS = [
    "scheme",
    "m",
    "n",
    "k",
    "experts",
    "m_tiles",
    "tokens",
    "channels",
    "split",
    "share",
    "stack",
    "slots",
    "resident",
    "band",
    "us",
]


def weights_and_problems():
    """Each weight's problems."""
    draw = random.Random(0)
    for (n, k), scheme in itertools.product(itertools.chain(*(FITTED | ALSO_FITTED).values()), SCHEMES):
        counts = [8, 16, 32, 64, 128, 512, 4096, *draw.sample([96, 160, 192, 256, 320, 384], 3)]
        yield [GemmProblem(scheme, m, n, k) for m in (*counts, *draw.sample([640, 768, 1024, 1536, 2048, 2944], 2))]
    for (experts, top, width, inner), scheme in itertools.product(EXPERT_LAYERS.values(), SCHEMES):
        for n, k in ((2 * inner, width), (width, inner)):
            counts = (1, 4, 16, 64, 128, 256, 512, 1024, 4096)
            yield [GemmProblem(scheme, m * top, n, k, experts=experts) for m in counts]


def top_of(problem):
    return next((top for experts, top, *_ in EXPERT_LAYERS.values() if experts == problem.experts), 1)


def variants_of(problem):
    """The model's favourites before its fit and after, and a draw of those that it does not rule out; shuffled."""
    costs, draw = costs_of(problem, SMS), random.Random(problem.m)
    unfitted = sorted(costs, key=lambda v: clocks(work_of(problem, v, layout(problem, v).stages, SMS), Constants()))
    ranked = [one for one in sorted(costs, key=costs.get) if costs[one] < 1.4 * min(costs.values())]
    favourites = list(dict.fromkeys(ranked[:FAVOURITES] + unfitted[:FAVOURITES]))
    rest = [one for one in ranked if one not in favourites]
    chosen = favourites + draw.sample(rest, min(OTHERS, len(rest)))
    return draw.sample(chosen, len(chosen))


def copies_of(problem):
    """A lifelike weight, often enough that none is read from L2. Experts are copies of one."""
    scheme, per = ("fp8", "block") if problem.scheme == "fp8_block" else (problem.scheme, "channel")
    one = pack(quantize_weight(torch.randn(problem.n, problem.k, device="cuda").bfloat16(), scheme, per=per))
    count = max(1, problem.experts)
    channels = torch.cat([one.channels] * count, dim=int(per == "channel"))
    copies = 2 * min(8, math.ceil(PAST_L2_BYTES / 2 / (count * problem.weight_bytes)))
    return [(one.blocks.repeat(count, 1, 1), channels) for _ in range(copies)]


def calls_of(problem, variant, x, weights, routings):
    """Each with the kernel that makes its inputs; the count of tiles along the tokens; and the first call's results."""
    if not problem.experts:
        calls = [
            lambda w=w: hopper.launch(problem, variant, prepare(x, problem, Activations()), *w, None) for w in weights
        ]
        return calls, math.ceil(problem.m / variant.tokens), calls[0]()[:: -(-problem.m // 7)]
    routed = [grouped.route(ids, problem, variant.tokens, bool(variant.slots)) for ids in routings]

    def call(weight, rows, table, m):
        gathered = prepare(x, replace(problem, m=m), Activations(), routing=Routing(rows))
        return hopper.launch(problem, variant, gathered, *weight, None, table)

    calls = [lambda w=w, r=r: call(w, *r) for w, r in zip(itertools.cycle(weights), routed, strict=False)]
    m_tiles = sum(int(table[0, 0]) for _, table, _ in routed) / len(routed)
    return calls, m_tiles, calls[0]()[routed[0][0].flatten()[:: -(-problem.m // 7)]]


def measure(problem, weights, timer, write):
    top = top_of(problem)
    x, other = torch.randn(problem.m // top, problem.k, device="cuda").bfloat16(), torch.ones(1024, device="cuda")
    routers = torch.rand(6 if len(x) <= 4 else 2, len(x), max(1, problem.experts), device="cuda")
    routings, first = [logits.topk(top).indices.int() for logits in routers], None
    for variant in variants_of(problem):
        calls, m_tiles, results = calls_of(problem, variant, x, weights[: 2 if problem.m > 512 else 16], routings)
        first = results.float() if first is None else first
        if not (results - first).norm() < 0.01 * first.norm():
            print("WRONG", problem, variant, flush=True)
            continue

        def step(calls=calls):  # half of the calls follow an ordinary kernel, as in a model
            for one, next_one in zip(calls[::2], calls[1::2], strict=True):
                other.neg_(), one(), next_one()

        us = timer(step, 1, replays=1 if problem.flops > 2e11 else 3) / len(calls) * 1e6
        write(asdict(problem) | asdict(variant) | {"m_tiles": round(m_tiles, 1), "us": round(us, 2)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", nargs="?", type=Path)
    parser.add_argument("--seconds", type=float, default=80, help="after which the rest is left out")
    parser.add_argument("--only", nargs="+", default=[*SCHEMES, "dense", "experts"])
    parser.add_argument("--most-tokens", type=int, default=4096)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    kinds = [(each, {each[0].scheme, "experts" if each[0].experts else "dense"}) for each in weights_and_problems()]
    wanted = (each for each, kind in kinds if kind <= set(options.only))
    work = [[problem for problem in each if problem.m <= options.most_tokens * top_of(problem)] for each in wanted]
    hopper.compile_variants(((p, v) for each in work for p in each for v in variants_of(p)), torch.bfloat16)
    if options.compile:
        return
    random.Random(0).shuffle(work)
    timer, deadline = BurstTimer(), time.monotonic() + options.seconds
    with options.out.open("w", buffering=1) as file:
        rows = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
        rows.writeheader()
        for done, problems in enumerate(work):
            if time.monotonic() > deadline:
                raise SystemExit(f"out of time after {done} of {len(work)} weights")
            weights = copies_of(problems[0])
            for problem in problems:
                measure(problem, weights, timer, rows.writerow)


if __name__ == "__main__":
    main()

"""Fits the kernels' cost model to the timings of tilings.py, and says how much slower its choices are than the best.

python -m benchmarks.kernels.fit benchmarks/results/tilings-h100.csv.xz [--write] [--left-out]
"""

import argparse
import csv
import lzma
from collections import defaultdict

import msgspec
import numpy as np
from scipy.optimize import minimize

from benchmarks.kernels.shapes import FITTED
from wattline.kernels.cost import CONSTANTS_FILE, Constants, Work, clocks, work_of
from wattline.kernels.variants import GemmProblem, Variant, layout

SMS, CLOCKS_A_US = 132, 1750
INPUT_BYTES_A_CLOCK = 1500  # the kernel that makes the inputs is in the timings, and costs each variant the same
SHARPNESS = 100  # costs that are 1% apart make odds of e to 1
START = np.log(msgspec.structs.astuple(Constants()))


class Timings:
    """Of several problems, whose rows lie together."""

    def __init__(self, by_problem):
        rows = [row for timed in by_problem.values() for row in timed]
        counts = [len(timed) for timed in by_problem.values()]
        self.problems, self.starts = list(by_problem), np.cumsum([0, *counts[:-1]])
        self.of_row = np.repeat(np.arange(len(counts)), counts)
        self.work = Work(*np.array([work for work, _ in rows], float).T)
        self.measured = np.log([us * CLOCKS_A_US for _, us in rows])
        self.loss = self.measured - np.minimum.reduceat(self.measured, self.starts)[self.of_row]
        moved = [p.m * p.k * (2 if p.experts else 0 if p.scheme == "w4a16" else 3) for p in self.problems]
        self.inputs = np.array(moved)[self.of_row] / INPUT_BYTES_A_CLOCK

    def predicted(self, logs):
        return np.log(clocks(self.work, Constants(*np.exp(logs))) + self.inputs)

    def mean(self, values, weights):
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(weights, self.starts)

    def objective(self, logs, choosing):
        """The error among a problem's good variants, then the loss of a choice made by these odds."""
        predicted = self.predicted(logs)
        errors, weights = predicted - self.measured, np.exp(-self.loss / 0.2)
        level = self.mean(errors, weights)
        spread = self.mean((errors - level[self.of_row]) ** 2, weights)
        odds = np.exp(-SHARPNESS * (predicted - np.minimum.reduceat(predicted, self.starts)[self.of_row]))
        fitting = 5 * spread.mean() + 0.5 * (level**2).mean() + 2e-5 * ((logs - START) ** 2).sum()
        return 100 * (fitting + choosing * self.mean(self.loss, odds).mean())

    def fit(self):
        shares = [name.endswith("_saves") for name in Constants.__struct_fields__]
        logs, bounds = START, list(zip(START - 4, np.where(shares, 0, START + 2), strict=True))
        for choosing in (0, 1):
            logs = minimize(self.objective, logs, (choosing,), "L-BFGS-B", bounds=bounds, options={"maxiter": 150}).x
        return logs

    def slowdowns(self, logs):
        parts = zip(np.split(self.predicted(logs), self.starts[1:]), np.split(self.loss, self.starts[1:]), strict=True)
        return [np.exp(loss[predicted.argmin()]) for predicted, loss in parts]


def read(path):
    by_scheme = defaultdict(lambda: defaultdict(list))
    with lzma.open(path, "rt") as file:
        for row in csv.DictReader(file):
            problem, variant = (msgspec.convert(row, kind, strict=False) for kind in (GemmProblem, Variant))
            if memory := layout(problem, variant):
                work = work_of(problem, variant, memory.stages, SMS, float(row["m_tiles"]))
                by_scheme[problem.scheme][problem].append((work, float(row["us"])))
    return by_scheme


def summary(slowdowns):
    return f"{np.exp(np.log(slowdowns).mean()) - 1:.1%} on average, {max(slowdowns) - 1:.0%} at worst"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings")
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    parser.add_argument("--left-out", action="store_true", help="also score each model's shapes by a fit without them")
    options, fitted = parser.parse_args(), {}
    for scheme, by_problem in sorted(read(options.timings).items()):
        logs = (timings := Timings(by_problem)).fit()
        fitted[scheme] = Constants(*(float(f"{value:.4g}") for value in np.exp(logs)))
        print(f"{scheme}, {len(by_problem)} problems: the choice is slower by {summary(timings.slowdowns(logs))}")
        slowdowns = []
        for shapes in FITTED.values() if options.left_out else ():
            unseen = {p: rows for p, rows in by_problem.items() if (p.n, p.k) in shapes and not p.experts}
            logs = Timings({p: rows for p, rows in by_problem.items() if p not in unseen}).fit()
            slowdowns += Timings(unseen).slowdowns(logs)
        if slowdowns:
            print(f"  with the model left out of the fit: {summary(slowdowns)}")
    if options.write:
        CONSTANTS_FILE.write_bytes(msgspec.json.format(msgspec.json.encode(fitted), indent=1) + b"\n")


if __name__ == "__main__":
    main()

"""A tuning run in the terminal."""

from wattline.kernels.tuning import KernelTuning, Ranking
from wattline.kernels.variants import GemmProblem
from wattline.report.terminal import console, interval, number, table


def show_progress(done: int, total: int, problem: GemmProblem) -> None:
    console(stderr=True).print(f"[{done + 1}/{total}] {problem.scheme} {_size(problem)}")


def show_tuning(result: KernelTuning) -> None:
    terminal = console()
    terminal.print(f"{result.gpu}, ranked by sustained {result.objective}. A call includes its quantization.\n")
    headers = ("Scheme", "M × N × K", "Winner", "Of", "Burst µs", "Held µs", "mJ", "TOP/s", "GB/s")
    terminal.print(table(headers, map(_cells, result.rankings), right=(1, 3, 4, 5, 6, 7, 8)))
    if any(ranking.burst_misled for ranking in result.rankings):
        terminal.print("\n* Another variant was faster in a burst.")
    terminal.print(f"\nThe choices are kept in {result.table}", soft_wrap=True)
    if result.passport:
        terminal.print(f"Added to {result.passport}:", soft_wrap=True)
        rows = [(name, interval(r.tflops, "TOP/s"), interval(r.gb_s, "GB/s")) for name, r in result.rates.items()]
        terminal.print(table(("", "", ""), rows))


def _size(problem: GemmProblem) -> str:
    return f"{problem.m} × {problem.n} × {problem.k}"


def _cells(ranking: Ranking) -> list[str]:
    best = ranking.finalists[0]
    notes = [f"{name} {count}" for name in ("split", "share", "stack") if (count := getattr(best.variant, name)) > 1]
    tile = ", ".join([f"{best.variant.tokens} × {best.variant.channels}", *notes]) + " *" * ranking.burst_misled
    energy = "unknown" if best.energy_mj is None else number(best.energy_mj)
    figures = number(best.burst_us), number(best.time_us), energy, number(ranking.tflops), number(ranking.gb_s)
    return [ranking.problem.scheme, _size(ranking.problem), tile, str(ranking.tried), *figures]

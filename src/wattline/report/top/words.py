"""How a GPU's state is worded and coloured, wherever it is shown. A verdict has a sign, so colour is never needed."""

from collections import Counter
from collections.abc import Sequence

from rich.style import Style

from wattline.report.top.lines import BOLD, FAILURE, GOOD, MUTED, PLAIN, WARNING, Line, joined, text
from wattline.top.snapshot import VERDICTS, GpuSnapshot, NodeSnapshot, OpenFinding

UNKNOWN = text("?", MUTED)
SIGNS: dict[str, tuple[str, Style]] = {
    "ok": ("●", GOOD),
    "unknown": ("?", MUTED),
    "warn": ("▲", WARNING),
    "fail": ("■", FAILURE),
    "note": ("·", MUTED),
}
LIMITS: dict[str, tuple[str, Style, str]] = {  # the word, its look, and what it means
    "compute": ("compute", PLAIN, "arithmetic is the limit"),
    "bandwidth": ("bandwidth", PLAIN, "memory bandwidth is the limit"),
    "power": ("power cap", PLAIN, "the power cap lowers the clock"),
    "capacity": ("capacity", PLAIN, "memory or the KV cache is full"),
    "communication": ("comms", PLAIN, "it waits for PCIe or NVLink"),
    "host": ("host", PLAIN, "it waits for the CPU"),
    "thermal": ("thermal", WARNING, "heat lowers the clock"),
    "hardware": ("hardware", FAILURE, "a hardware slowdown cuts the clock"),
    "idle": ("idle", MUTED, "no kernel runs"),
}
_STANDINGS = {"out": "taken out of service", "at the cap": "still in service, as too many nodes are out"}
_NEAR_C = 5.0  # of the slowdown
_SOON_S = 120.0


def sign(verdict: str) -> tuple[str, Style]:
    return SIGNS.get(verdict, SIGNS["unknown"])


def verdict(health: str) -> Line:
    return text(f"{sign(health)[0]} {health}", sign(health)[1])


def tally(gpus: Sequence[GpuSnapshot]) -> Line:
    counts = Counter(gpu.health for gpu in gpus)
    return joined((text(f"{sign(v)[0]} {counts[v]} {v}", sign(v)[1]) for v in reversed(VERDICTS) if counts[v]), "  ")


def limit(gpu: GpuSnapshot) -> Line:
    if gpu.state != "up":
        return text("lost", FAILURE) if gpu.state == "lost" else text("no data", MUTED)
    return text(*LIMITS[gpu.limit][:2]) if gpu.limit in LIMITS else UNKNOWN


def amount(value: float | None, spec: str, unit: str = "", style: Style = PLAIN) -> Line:
    return UNKNOWN if value is None else text(format(value, spec), style) + (text(unit, MUTED) if unit else [])


def share(gpu: GpuSnapshot) -> Line:
    return amount(gpu.ceiling_share, ".0%", style=MUTED if gpu.limit == "idle" else PLAIN)


def heat_style(gpu: GpuSnapshot, usual: Style = PLAIN) -> Style:
    near = gpu.throttle == "now" or (gpu.headroom_c is not None and gpu.headroom_c <= _NEAR_C)
    return WARNING if near else usual


def temperature(gpu: GpuSnapshot) -> Line:
    return amount(gpu.temp_c, ".0f", " °C", heat_style(gpu))


def memory(gpu: GpuSnapshot) -> Line:
    if gpu.memory_used_mib is None or not gpu.memory_total_mib:
        return UNKNOWN
    return amount(gpu.memory_used_mib / 1024, ".0f", f"/{gpu.memory_total_mib / 1024:.0f} GiB")


def watts(power_w: float) -> Line:
    return amount(power_w / 1e3, ".1f", " kW") if power_w >= 1000 else amount(power_w, ".0f", " W")


def total_power(gpus: Sequence[GpuSnapshot]) -> Line:
    """Of those that are known, and marked as a least where some are not."""
    known = [gpu.power_w for gpu in gpus if gpu.power_w is not None]
    return text("≥", MUTED) * (len(known) < len(gpus)) + watts(sum(known)) if known else []


def rounded(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def throttle(gpu: GpuSnapshot) -> Line:
    if gpu.throttle == "ahead" and gpu.time_to_throttle_s:
        return text(f"in {rounded(gpu.time_to_throttle_s)}", WARNING if gpu.time_to_throttle_s <= _SOON_S else PLAIN)
    return {"now": text("now", WARNING), "none": text("no", MUTED)}.get(gpu.throttle, UNKNOWN)


def users(gpu: GpuSnapshot) -> Line:
    """The pod or job, or else the largest process."""
    names = gpu.allocations or [process.name or f"pid {process.pid}" for process in gpu.processes or ()]
    if not names:
        return [] if gpu.processes is None else text("nothing", MUTED)
    return text(names[0]) + (text(f" +{len(names) - 1}", MUTED) if names[1:] else [])


def finding(found: OpenFinding) -> Line:
    mark, style = sign(found.severity)
    return text(f"{mark} {found.title or found.kind}", style)


def gravest(findings: Sequence[OpenFinding]) -> Line:
    """Of those that ask for something."""
    grave = [found for found in findings if found.severity != "note" or found.action != "keep"]
    return finding(grave[0]) + (text(f" +{len(grave) - 1}", MUTED) if grave[1:] else []) if grave else []


def product(name: str | None) -> str:
    return (name or "unknown GPU").removeprefix("NVIDIA ").removeprefix("AMD ")


def makeup(gpus: Sequence[GpuSnapshot]) -> str:
    """ "8 × H100 80GB HBM3", or "8 GPUs" where they differ."""
    names = {gpu.name for gpu in gpus if gpu.name and gpu.name != "unknown GPU"}
    if len(names) == 1:
        return f"{len(gpus)} × " * (len(gpus) > 1) + product(*names)
    return f"{len(gpus) or 'no'} GPU{'s' * (len(gpus) != 1)}"


def node_tally(nodes: Sequence[NodeSnapshot]) -> Line:
    """The nodes with the gravest trouble of their own, such as a switch's, which leaves each of their GPUs ok."""
    for severity in ("fail", "warn"):
        if count := sum(any(found.severity == severity for found in node.findings) for node in nodes):
            sign, style = SIGNS[severity]
            return text(f"{sign} {count} nodes" if count > 1 else f"{sign} 1 node", style)
    return []


def node_trouble(node: NodeSnapshot) -> Line:
    """What is wrong with a node beside its GPUs."""
    if node.problem:
        return text(f"? {node.problem}", WARNING)
    standing = text(_STANDINGS[node.standing], BOLD) if node.standing in _STANDINGS else []
    silent = text(f"? {', '.join(node.silent)} not read", MUTED) if node.silent else []
    return joined([standing, gravest(node.findings), silent])

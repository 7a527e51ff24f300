"""How eagerly the Hopper kernel asks memory for its weights. `stage_bytes` are those of all running blocks together."""

from wattline.kernels.variants import MAX_STAGES, GemmProblem, Variant

_MEMORY_BYTES_A_CLOCK = 1700  # an H100's bandwidth over its SM clock; the kernels care little for an error of a third


def pace_of(stage_bytes: int) -> int:
    return stage_bytes // _MEMORY_BYTES_A_CLOCK


def window_of(problem: GemmProblem, stage_bytes: int, one_wave: bool) -> int:
    """The stages that a block may have in flight.

    A few megabytes keep memory busy. Longer queues let some blocks fall behind, and those then finish alone. That costs
    most with 4-bit weights, which take long to multiply. With 8 bits, a last wave needs all that it can get.
    """
    if problem.scheme == "w4a16":
        return max(2, round(5e6 / stage_bytes)) + bool(problem.experts)
    return max(3, round(9e6 / stage_bytes)) if one_wave and not problem.experts else MAX_STAGES


def head_of(problem: GemmProblem, variant: Variant, stage_bytes: int) -> int:
    """The stages that are sent for first of all. The tokens queue behind them, so a wide tile has fewer."""
    if problem.scheme != "w4a16" and not problem.experts:  # the kernel that quantizes the tokens runs first
        return 0
    return max(1, round((3e6 if variant.tokens <= 32 else 1.5e6) / stage_bytes))

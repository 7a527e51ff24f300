"""The search for the highest Poisson rate at which enough requests meet both the TTFT and the TPOT SLO.

A trial is its rate and its strain: the factor by which the SLO would have to grow for enough requests to meet it.
"""

from math import ceil, log

STEP = 1.11
RESOLUTION = 1.06


def strain(search, latencies_ms):
    each = sorted(max(ttft / search["ttft_ms"], tpot / search["tpot_ms"]) for ttft, tpot in latencies_ms)
    return each[ceil(search["attainment"] * len(each)) - 1]


def bracket(trials):
    """The trials of the highest rate that held and of the lowest that did not. Either is None until there is one."""
    return max((t for t in trials if t[1] <= 1), default=None), min((t for t in trials if t[1] > 1), default=None)


def next_rate(search, trials):
    """Steps away from the predicted rate, and then bisects. None once the cliff is found."""
    if not trials:
        return search["predicted_rate"]
    held, missed = bracket(trials)
    if held and missed:
        return round((held[0] * missed[0]) ** 0.5, 3) if missed[0] / held[0] > RESOLUTION else None
    step = STEP ** max(1, len(trials) - 1)
    return round(held[0] * step if held else missed[0] / step, 3)


def cliff_rate(trials):
    """Where the strain crosses one, between the two trials around it, in logarithms. None if there are no such two."""
    held, missed = bracket(trials)
    return held and missed and held[0] * (missed[0] / held[0]) ** (log(held[1]) / log(held[1] / missed[1]))

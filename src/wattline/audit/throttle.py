"""What a step's kernels lose to the power limit when a fix takes away the pauses between them."""

import numpy as np
from msgspec.structs import replace

from wattline.audit.pricing import Pricer
from wattline.audit.profile import COMMUNICATION, Profile
from wattline.physics.run import run
from wattline.workload.ops import Op, Stream

_DUTIES = np.linspace(0.05, 1.0, 20)  # shares of a step in which the GPU works
_PRODUCTS = 12  # the longest, which stand for all


class Throttle:
    """By the card's model of the traced mix: its products for their time, and passes over memory for the rest."""

    def __init__(self, profile: Profile, pricer: Pricer) -> None:
        self._slowdowns = np.ones_like(_DUTIES)
        duration = profile.gpu.duration
        timed = [(float(duration[product.activities].sum()), product) for product in profile.products]
        longest = sorted(timed, key=lambda pair: -pair[0])[:_PRODUCTS]
        works = [(time_us, product.work or pricer.stand_in(product, time_us)) for time_us, product in longest]
        shares = [(time_us, pricer.runnable(work.op)) for time_us, work in works if work and time_us > 0]
        busy_us = float(duration[profile.lane < COMMUNICATION].sum())
        if not shares or busy_us <= 0:
            return
        multiplying = min(sum(time_us for time_us, _ in timed) / busy_us, 1.0)
        scale = multiplying / sum(time_us for time_us, _ in shares)
        mix: list[tuple[float, Op]] = [
            *((scale * time_us, op) for time_us, op in shares),
            (1 - multiplying, Stream(1e8)),
        ]
        # Together they take a millisecond at the top clock.
        ops = [replace(op, count=op.count * share / float(run(pricer.card, [op]).burst_ms)) for share, op in mix]
        wait_ms = 1 / _DUTIES - 1
        self._slowdowns = run(pricer.card, ops, wait_ms=wait_ms).time_ms - wait_ms

    def slowdown(self, duty: float, traced_duty: float) -> float:
        """The share by which kernels take longer at `duty`. A GPU that rests more is not credited with a gain."""
        after, before = np.interp([duty, traced_duty], _DUTIES, self._slowdowns)
        return max(float(after / before) - 1, 0.0)

"""Signs that training in fewer bits is going wrong: non-finite values, a collapsing loss scale, a drifting loss."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

_HELD_STEPS = 50  # for which a loss scale must stay, to count as the run's own level
_COLLAPSE = 256  # eight halvings, where a healthy scaler makes one or two and climbs back
DRIFT_STEPS = 50
_STANDARD_ERRORS = 3


class Numerics:
    """`baseline` holds the losses of a full-precision run of the same job, by step."""

    def __init__(self, baseline: Sequence[float | None] = (), drift_limit: float = 0.02) -> None:
        self.baseline, self.drift_limit = baseline, drift_limit
        self.non_finite_steps = 0
        self.scale: float | None = None
        self._level = 0.0
        self._held = 0
        self._pairs: deque[tuple[float, float]] = deque(maxlen=DRIFT_STEPS)

    def add(self, step: int, loss: float | None, grad_norm: float | None = None, scale: float | None = None) -> None:
        # A loss scaler overflows its gradients on purpose now and then, and skips that step.
        watched = (loss,) if scale is not None else (loss, grad_norm)
        self.non_finite_steps += any(value is not None and not math.isfinite(value) for value in watched)
        if scale is not None:
            self._held, self.scale = self._held + 1 if scale == self.scale else 1, scale
            if self._held >= _HELD_STEPS:
                self._level = scale
        expected = self.baseline[step] if step < len(self.baseline) else None
        if loss is not None and expected is not None and math.isfinite(loss) and math.isfinite(expected):
            self._pairs.append((loss, expected))
        elif step >= len(self.baseline):
            self._pairs.clear()
        elif loss is not None and self._pairs:  # so that a verdict does not outlive the losses that can be compared
            self._pairs.popleft()

    @property
    def scale_collapsed(self) -> bool | None:
        return None if self.scale is None else not (self.scale >= 1 and self.scale > self._level / _COLLAPSE)

    @property
    def drift(self) -> float | None:
        """How far the recent losses lie above the baseline's at the same steps, as a share. None past its end."""
        return self._drift()[0] if len(self._pairs) == DRIFT_STEPS else None

    @property
    def drifted(self) -> bool | None:
        """Past the limit, and past what the differences' own scatter explains."""
        if len(self._pairs) < DRIFT_STEPS:
            return None
        drift, error = self._drift()
        return abs(drift) > max(self.drift_limit, _STANDARD_ERRORS * error)

    def _drift(self) -> tuple[float, float]:
        size = statistics.fmean(abs(expected) for _, expected in self._pairs) or 1.0
        gaps = [(loss - expected) / size for loss, expected in self._pairs]
        mean = statistics.fmean(gaps)
        return mean, math.dist(gaps, [mean] * len(gaps)) / math.sqrt(len(gaps) * (len(gaps) - 1))

"""When a logged fault happened, and whether it still matters."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TypeVar

from msgspec.structs import replace

from wattline.core.quantities import format_duration
from wattline.diagnose.result import HealthFinding
from wattline.telemetry.logs.log import KernelEvent, Series

LONG_PAST_S = 86400.0
E = TypeVar("E", bound=KernelEvent)


def age_s(event: KernelEvent, series: Series) -> float | None:
    """From the event's last line to the end of its log, or of the readings if those go on longer."""
    if event.time_s is not None and "none" not in (event.clock, series.clock) and len(series):
        return max(float(series.time_s[-1]) - event.time_s - event.lasted_s, event.age_s or 0)
    return event.age_s


def present_and_past(events: Sequence[E], series: Series) -> tuple[list[E], list[E]]:
    present: list[E] = []
    past: list[E] = []
    for event in events:
        (past if event.restarted or (age_s(event, series) or 0) > LONG_PAST_S else present).append(event)
    return present, past


def as_past(found: HealthFinding, events: Sequence[KernelEvent], series: Series) -> HealthFinding:
    """Time alone mends nothing: only a restart, or readings since, show that a failed part came back."""
    seen_since = len(series) > 0 and not series.peak("lost")
    if found.severity == "fail" and not (seen_since or all(event.restarted for event in events)):
        evidence = f"{found.evidence} Nothing in the logs shows a reset since."
        return replace(found, title=f"{found.title}, long past", evidence=evidence, severity="warn", action="retest")
    calm = "Nothing, unless it comes again."
    return replace(found, title=f"{found.title}, in the past", severity="note", action="keep", remedy=calm)


def when(events: Sequence[KernelEvent], series: Series) -> str:
    event, spread = events[0], len(events) > 1 or events[0].lasted_s >= 1
    dated = event.time_s is not None and event.clock != "none" and 0 < event.time_s < 1e11
    at = f"{', first' * spread} at {datetime.fromtimestamp(event.time_s or 0, UTC):%Y-%m-%d %H:%M:%S}" if dated else ""
    ago_s = (age_s(event, series) or 0) + event.lasted_s
    return at + (f", {format_duration(ago_s)} before the log ends" if ago_s >= 60 else "")


def times(events: Sequence[KernelEvent]) -> str:
    count = sum(event.count for event in events)
    return f" {count:,} times" if count > 1 else ""


def bursts(events: Sequence[KernelEvent]) -> int:
    """How many separate occasions these were. One fault writes many lines within minutes."""
    count, until_s = 0, float("-inf")
    for event in sorted(events, key=lambda event: event.time_s or 0):
        count += (event.time_s or 0) > until_s
        until_s = max(until_s, (event.time_s or 0) + event.lasted_s + 180)
    return count

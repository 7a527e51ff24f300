"""What the kernel's other messages mean: SXids, PCIe errors, failed starts, network adapters and the host."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from wattline.diagnose.history import age_s, as_past, present_and_past, times, when
from wattline.diagnose.remedies import KINDS, finding
from wattline.diagnose.result import HealthFinding
from wattline.telemetry.logs.log import KernelEvent, Series

# Lines in a day from which a harmless kind warns. The kernel writes two for each corrected PCIe error.
_MANY = {"pcie_corrected": 100, "host_corrected": 100, "ecc_corrected": 100, "adapter_timeout": 3}
_FLAPS = 3
_LASTING = ("start_failed", "driver_failed", "adapter_failed", "fabric_failed", "lost", "remap_failed")
_MOST_QUOTED = 3
# SXids, by NVIDIA's Fabric Manager guide. Any other is as grave as its line says.
_SXID_FATAL = (10003, 12020, 20034, 22003, 22011, *range(23001, 23018))
_SXID_STALLS = (11004, 12028, 19084)  # called non-fatal, as the switch lives on, but a GPU's traffic stops
_SXID_FURTHER = ("Severity", "Data {")
_SXID_HARMLESS = (
    *(11012, 11021, 11022, 11023, 12021, 12023, 15008, 15011, 19049, 19055, 19057, 19059, 19062, 19065, 19068, 19071),
    *(24001, 24002, 24003, 20001, 22013, 10005),
)


def event_findings(events: Sequence[KernelEvent], readings: Series) -> Iterator[HealthFinding]:
    """A finding for each kind, and another for its past. `readings` are those of the GPU that the events are of."""
    by_kind: dict[str, list[KernelEvent]] = {}
    for event in events:
        by_kind.setdefault(_sxid_kind(event, events) if event.kind == "sxid" else event.kind, []).append(event)
    for kind, own in by_kind.items():
        present, past = present_and_past(own, readings)
        if kind in _LASTING and not len(readings):  # a part that never came back says nothing more
            present = [event for event in own if not event.restarted and (event in present or not event.recovered)]
            past = [event for event in own if event not in present]
        if present:
            yield _present(kind, present, readings)
        elif KINDS[kind].severity != "note":
            yield as_past(_finding(kind, past, readings), past, readings)


def _present(kind: str, events: list[KernelEvent], readings: Series) -> HealthFinding:
    if standing := [event for event in events if not (event.recovered or _started_since(event, readings))]:
        found = _finding(kind, standing, readings)
        many = sum(event.count for event in standing) >= _MANY.get(kind, float("inf"))
        return replace(found, severity="warn", action="retest") if many else found
    found = _finding(kind, events, readings)
    most = max(sum(event.count for event in events if event.device == each.device) for each in events)
    if found.severity == "fail" or most >= _FLAPS:
        return replace(found, evidence=f"{found.evidence} It has come back since.", severity="warn", action="retest")
    return replace(found, evidence=f"{found.evidence} It has come back since.", severity="note", action="keep")


def _started_since(event: KernelEvent, readings: Series) -> bool:
    """The driver logs a failed start, but not the later one that works."""
    dated = "none" not in (event.clock, readings.clock) and "temp_c" in readings and not readings.peak("lost")
    return event.kind == "start_failed" and dated and (age_s(replace(event, age_s=None), readings) or 0) > 0


def _sxid_kind(event: KernelEvent, beside: Sequence[KernelEvent]) -> str:
    """An error's further lines give only its severity and registers, and take the kind of the first."""
    said = " ".join(other.text for other in beside if (other.code, other.device) == (event.code, event.device))
    words = said if event.text.startswith(_SXID_FURTHER) else event.text
    non_fatal = re.search(r"(?i)non-?fatal|Severity 0", words)
    if re.search(r"(?i)(?<!non-)\bfatal|Severity 1", words) or (event.code in _SXID_FATAL and not non_fatal):
        return "sxid_fatal"
    return "sxid_stall" if event.code in _SXID_STALLS else "sxid_harmless" if event.code in _SXID_HARMLESS else "sxid"


def _finding(kind: str, events: list[KernelEvent], readings: Series) -> HealthFinding:
    unknown = kind.startswith("unknown")
    if kind.startswith("sxid"):
        events = [event for event in events if not event.text.startswith(_SXID_FURTHER)] or events
    groups: dict[object, list[KernelEvent]] = {}
    for event in events:
        groups.setdefault(event.text if unknown else (event.device, event.code), []).append(event)
    quoted = [f"{_quoted(own[0])}{times(own)}{when(own, readings)}" for own in [*groups.values()][:_MOST_QUOTED]]
    more = f"; and {len(groups) - _MOST_QUOTED:,} more" if len(groups) > _MOST_QUOTED else ""
    title = f"SXid {events[0].code}: {KINDS[kind].title}" if kind.startswith("sxid") else KINDS[kind].title
    return finding(kind, f"{'; '.join(quoted)}{more}.", title=title)


def _quoted(event: KernelEvent) -> str:
    if event.kind == "sxid":
        return f'SXid {event.code}{f" on {event.device}" if event.device else ""}, "{event.text}"'
    return f'The log says "{event.text}"'

"""What a GPU's Xids mean, with the cause before what followed from it. The codes are in `xids.toml`."""

import re
from typing import get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from wattline.core.files import read_bundled
from wattline.diagnose.history import as_past, bursts, present_and_past, times, when
from wattline.diagnose.remedies import KINDS, finding
from wattline.diagnose.result import Action, HealthFinding, Place, Severity
from wattline.telemetry.logs.log import GpuLog, XidEvent


class _Response(Struct, frozen=True):
    severity: Severity
    place: Place
    action: Action
    remedy: str


class _Codes(Struct, frozen=True):
    codes: list[int]
    meaning: str
    response: str


class _Catalogue(Struct, frozen=True):
    codes: list[_Codes]
    responses: dict[str, _Response]


_CATALOGUE = read_bundled(__file__, _Catalogue)
_BY_CODE = {code: (entry.meaning, entry.response) for entry in _CATALOGUE.codes for code in entry.codes}
_FOLLOWERS = (43, 45, 154, 171, 172)
_HARMLESS_LINK_DOWN = (0b100110, 0b101000)  # causes, in bits 20 to 25 of Xid 149's first word, that need no reset
# Of Xid 74's seven registers, four can be read. These are their bits that need no action.
_HARMLESS_BITS = {0: 1 << 0 | 1 << 23 | 1 << 30, 2: 0, 3: 0, 4: 1 << 20 | 1 << 23 | 1 << 26 | 1 << 29}
_OFTEN = 5  # bursts in a day, from which a harmless code of the card's own is worth a test


def xid_findings(gpu: GpuLog) -> list[HealthFinding]:
    """One finding for the Xids that still matter, and one for those long past."""
    # The driver's event for Xid 154 does not name the action, and comes also when the action returns to none.
    settled = gpu.series.last("needs_reset") == 0
    xids = [xid for xid in gpu.xids if xid.text or not (xid.code == 154 and settled)]
    xids += _causes_left_out(xids)
    worded = {xid.code for xid in xids if xid.text and not xid.restarted}
    present, past = present_and_past(
        [x for x in xids if x.text or x.code not in worded or not _has_forms(x)], gpu.series
    )
    found = [_repeated(_finding(present, gpu), present)] if present else []
    return found + ([as_past(_finding(past, gpu), past, gpu.series)] if past else [])


def _causes_left_out(xids: list[XidEvent]) -> list[XidEvent]:
    """Xid 45 names the Xid that ended the job, whose own line an excerpt or a full buffer may have lost."""
    named = {int(cause[1]): xid for xid in xids if (cause := re.search(r"by previous Xid (\d{1,4})", xid.text))}
    codes = {xid.code for xid in xids}
    return [replace(xid, code=code, text="", count=1) for code, xid in named.items() if code not in codes]


def xid_action(xid: XidEvent) -> Action:
    return _meaning(xid)[1].action


def _has_forms(xid: XidEvent) -> bool:
    """Whether the code alone says too little, so that the kernel's line of the same event is the better witness."""
    return xid.code in (74, 154) or 144 <= xid.code <= 150


def _meaning(xid: XidEvent) -> tuple[str, _Response]:
    if xid.code not in _BY_CODE:
        usual, meaning = KINDS["xid"], xid.text or "a code that Wattline does not list"
        return meaning, _Response(usual.severity, usual.place, usual.action, usual.remedy)
    meaning, name = (_has_forms(xid) and _form(xid)) or _BY_CODE[xid.code]
    response = _CATALOGUE.responses[name]
    if response.severity == "fail" and xid.latched:
        response = replace(response, severity="warn", action="retest")
    return meaning, response


def _form(xid: XidEvent) -> tuple[str, str] | None:
    """The meaning and the response that the line's own words give."""
    if xid.code == 154:
        if not (named := re.search(r" to 0x\w+ \((.*)\)", xid.text)):
            return None
        response = "harmless" if named[1] == "None" else "restart" if "Reboot" in named[1] else "reset"
        return f"recovery action: {named[1]}", response
    words = [int(word, 16) for word in re.findall(r"0x[\da-fA-F]{1,8}\b", xid.text.rpartition("(")[2])]
    harmless = "a non-fatal NVLink error", "harmless_link"
    if re.search(r"(?i)\bnon-?fatal\b", xid.text):
        return harmless
    if xid.code == 74:
        bits = [(words[at], fine) for at, fine in _HARMLESS_BITS.items()] if len(words) == 7 else []
        return harmless if any(word for word, _ in bits) and not any(word & ~fine for word, fine in bits) else None
    if xid.code == 149 and "NETIR_LINK" in xid.text and words and words[0] >> 20 & 63 in _HARMLESS_LINK_DOWN:
        return "an NVLink was taken down by software", "harmless_link"
    return ("a fatal NVLink error", "nvlink") if re.search(r"(?i)\bfatal\b", xid.text) else None


def _gravity(xid: XidEvent) -> int:
    return get_args(Severity).index(_meaning(xid)[1].severity)


def _deciding(events: list[XidEvent]) -> XidEvent:
    """Of one code's events, the last of the gravest. A recovery action is replaced by the next."""
    return events[-1] if events[0].code == 154 else max(reversed(events), key=_gravity)


def _finding(xids: list[XidEvent], gpu: GpuLog) -> HealthFinding:
    by_code: dict[int, list[XidEvent]] = {}
    for xid in sorted(xids, key=lambda xid: (xid.code in _FOLLOWERS, xid.time_s or 0)):
        by_code.setdefault(xid.code, []).append(xid)
    latched = " at some time before the log, as DCGM keeps the last code"
    lines = [
        f"{code} ({_meaning(_deciding(events))[0]}){times(events)}"
        + (latched if events[0].latched else when(events, gpu.series))
        for code, events in by_code.items()
    ]
    # The gravest decides what to do; of equally grave ones, the first is the cause.
    cause = max(map(_deciding, by_code.values()), key=_gravity)
    meaning, response = _meaning(cause)
    changes = asdict(response) | {"title": f"Xid {cause.code}: {meaning}"}
    if response.place == "workload":
        changes["next_test"] = "Run the application under compute-sanitizer."
    return finding("xid", f"Xid {', then '.join(lines)}.", **changes)


def _repeated(found: HealthFinding, xids: list[XidEvent]) -> HealthFinding:
    """Harmless codes that keep coming point to the card. So do exceptions that always strike one TPC."""
    if found.severity != "note":
        return found
    located = [(unit[0], xid) for xid in xids if xid.code == 13 and (unit := re.search(r"GPC \d+, TPC \d+", xid.text))]
    own = [xid for xid in xids if _meaning(xid)[1].place != "workload"]
    counts = {code: bursts([xid for xid in own if xid.code == code]) for code in {xid.code for xid in own}}
    if len({unit for unit, _ in located}) == 1 and (count := bursts([xid for _, xid in located])) >= 2:
        reason = f"Xid 13 struck {located[0][0]} on {count} occasions, and no other unit."
    elif counts and counts[code := max(counts, key=counts.__getitem__)] >= _OFTEN:
        reason = f"Xid {code} came on {counts[code]} occasions within a day."
    else:
        return found
    usual = {**asdict(_CATALOGUE.responses["retest"]), "next_test": KINDS["xid"].next_test}
    return replace(found, evidence=f"{found.evidence} {reason}", **usual)

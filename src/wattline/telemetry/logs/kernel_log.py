"""Faults in `dmesg`, syslog, the journal, /dev/kmsg, or a program's output, gathered in bounded memory."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from wattline.telemetry.logs.kernel_rules import HINTS, LINE_CHARS, KnownLine, known_line, message_of
from wattline.telemetry.logs.log import Clock, GpuLog, KernelEvent, Log, ServerLog, XidEvent, bus_id, mark
from wattline.telemetry.logs.stamps import moment

_HINT = re.compile(HINTS)
_STAMPED = re.compile(
    r"(?m)^(?:<\d+>)?\[ *\d+\.\d{6}\]|^\[\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\] | kernel:[ \[]"
    r"|^\d{1,3},\d+,\d+,[-c+][^;\n]*;"
    r"|^(?:\w+ *:\w+ *: )?\d{4}-\d\d-\d\dT[\d:]{8},\d{6}[-+]\d\d:?\d\d [A-Za-z]"
    r"|^\[\w{3} \d\d \d{4} [\d:]{8}\] \[[A-Z]+\] \[tid"
)
_KERNEL_HOST = re.compile(r"\d\S* (\S+) kernel: ")
_SYSLOG = re.compile(  # a time, a host and a program
    r"(?m)^(?:[A-Z][a-z]{2} [ \d]\d |\d{4}-\d\d-\d\dT)\d\d:\d\d:\d\d\S{0,20} "
    r"([\w.-]{1,253}) (?:kernel|\S{1,80}\[\d+\]): "
)
_FIRST_DATE_S, _YEARLESS_UNTIL_S = 730 * 86400, 1096 * 86400  # 1972, where `moment` puts a date without a year
_HALF_A_YEAR_S = 183 * 86400
_BURST_S = 180.0  # of silence ends a burst, as in NVIDIA's own tools
_MOST_BURSTS, _MOST_FORMS, _MOST_FAULTS, _EDGE_CHARS = 12, 24, 20_000, 2**15
_QUOTED_CHARS = 300
_UNKNOWN = ("unknown_message", "unknown_error")
_NEW_MESSAGE = re.compile(r"NVRM: (GPU\d+ )?\w*[a-z][A-Z_]\w*: ")  # a function's name, which no wrapped line has
_SIGNIFICANT = re.compile(
    r"(?i)non-?fatal|fatal|Severity \d|^[A-Z_\d]{3,}\b|GPC \d+, TPC \d+|previous Xid \d+|\(0x[\w ,]+\)"
)
_Time = tuple[float, Clock]


class _Place(NamedTuple):
    line: int
    time: _Time | None

    @property
    def date_s(self) -> float:
        return self.time[0] if self.time and self.time[0] >= _FIRST_DATE_S else 0.0

    def precedes(self, other: "_Place") -> bool:
        """By date, since a log may run backwards or be rotated files put together; failing that, by line."""
        ours, theirs = self.date_s, other.date_s
        # Dates without a year say nothing across a new year, nor beside dates that have one.
        if min(ours, theirs) < _YEARLESS_UNTIL_S and abs(ours - theirs) > _HALF_A_YEAR_S:
            return self.line < other.line
        return ours < theirs if ours != theirs else self.line < other.line


@dataclass(slots=True)
class _Burst:
    said: KnownLine
    first: _Place
    last: _Place
    count: int


def is_kernel_log(text: str) -> bool:
    return bool(_STAMPED.search(text[:2000])) or "NVRM: " in text


def tells_of_a_fault(text: str) -> bool:
    """For lines without stamps: a few that were pasted, or a program's output."""
    return any((known := known_line(message_of(line))) and known.rule.kind for _, line in hinted_lines(text))


def is_syslog(text: str) -> bool:
    """A whole system's log, in which the kernel may not speak for thousands of lines."""
    return bool(_SYSLOG.search(text[:2000]))


def hinted_lines(text: str) -> list[tuple[int, str]]:
    """The lines that a rule might fit, with their numbers."""
    return [(n, line) for n, line in enumerate(text.split("\n")) if _HINT.search(line)] if _HINT.search(text) else []


class KernelScan:
    """Takes a log in pieces of whole lines. With `boot_s`, times since boot become dates."""

    def __init__(self, boot_s: float | None = None) -> None:
        self._boot_s, self._lines = boot_s, 0
        self._faults: dict[tuple[str | None, str | None, str, int], dict[object, list[_Burst]]] = {}
        self._marks: dict[tuple[str, str | None], dict[str | None, list[_Place]]] = {}  # by name, device and host
        self._latest_mark: dict[tuple[str | None, str | None], str] = {}
        self._restart_line: dict[str | None, int] = {}
        self._wrapped_until: dict[str | None, int] = {}
        self._unfinished: dict[str | None, _Burst | None] = {}
        self._uuids: dict[tuple[str | None, str | None], str | None] = {}
        self._hosts: set[str] = set()
        self._start: _Place | None = None
        self._end: _Place | None = None

    def feed(self, text: str, now_s: float | None = None) -> bool:
        """Whether any of these lines mattered. With `now_s`, they are taken to have been written then."""
        return self.feed_chosen(text, [(number, line, 1) for number, line in hinted_lines(text)], now_s)

    def feed_chosen(self, text: str, chosen: list[tuple[int, str, int]], now_s: float | None = None) -> bool:
        """A text, and its lines worth reading: each one's number, itself, and how many like it it stands for."""
        head, tail = text[:_EDGE_CHARS].split("\n"), text[-_EDGE_CHARS:].split("\n")[len(text) > _EDGE_CHARS :]
        self._hosts.update(filter(None, map(_host, head + tail)))
        self._start = self._start or self._first_timed(head, self._lines)
        mattered, at = False, 0
        for number, line, count in chosen:
            if said := known_line(message_of(line)):
                time: _Time | None = self._time(line) if now_s is None else (now_s, "utc")
                if line.startswith("-- "):  # the journal's mark of a boot has no time, and takes its neighbours' later
                    at = text.find(line, at) + 1
                    near = text[max(at - LINE_CHARS, 0) : at].split("\n")[-2:] + text[at : at + 200].split("\n")[1:2]
                    time = max(filter(None, map(self._time, near)), default=None)
                mattered |= self._add(said, _host(line), _Place(self._lines + number, time), count)
        self._lines += text.count("\n") + 1
        self._end = self._first_timed(tail[::-1], self._lines) or self._end
        return mattered

    def _time(self, line: str) -> _Time | None:
        time = moment(line)
        since_boot = time and time[1] == "none" and self._boot_s is not None
        return ((self._boot_s or 0) + time[0], "utc") if time and since_boot else time

    def _first_timed(self, lines: list[str], number: int) -> _Place | None:
        return next((_Place(number, time) for line in lines[:50] if (time := self._time(line))), None)

    def _add(self, said: KnownLine, host: str | None, place: _Place, count: int) -> bool:
        rule = said.rule
        if host:
            self._hosts.add(host)
        if rule.kind in _UNKNOWN and place.line <= self._wrapped_until.get(host, -1):
            if burst := self._unfinished[host]:
                text = f"{burst.said.text} {said.text.removeprefix('NVRM:').strip()}"
                burst.said = burst.said._replace(text=text[:_QUOTED_CHARS])
            if burst or not _NEW_MESSAGE.match(said.text):
                return False
        if rule.wraps:
            self._wrapped_until[host], self._unfinished[host] = place.line + rule.wraps, None
        if rule.mark == "named":
            self._uuids[host, bus_id(said.device)] = mark(said.text)
        elif rule.mark:
            self._add_mark(rule.mark, said.device, host, place)
        elif rule.kind and rule.unless_after != self._latest_mark.get((host, said.device)):
            self._add_fault(said, host, place, count)
        return bool(rule.kind or rule.mark)

    def _add_mark(self, name: str, device: str | None, host: str | None, place: _Place) -> None:
        # The last by line and the last by date settle it, however many a log holds.
        own = self._marks.setdefault((name, device), {}).setdefault(host, [place, place])
        own[:] = place, max(place, own[1], key=lambda each: each.date_s)
        if name == "amd_reset" and device:  # some of that driver's complaints name no card
            self._add_mark(name, "", host, place)
        if name != "plugged":  # a cable that leads nowhere does not make a port one that is in use
            self._latest_mark[host, device] = name
        if name in ("boot", "driver", "probe"):
            self._restart_line[host] = place.line

    def _add_fault(self, said: KnownLine, host: str | None, place: _Place, count: int) -> None:
        key = host, said.device, said.rule.kind, said.code
        if key not in self._faults and len(self._faults) >= _MOST_FAULTS:  # what is past the limit loses its address
            key, said = (None, None, said.rule.kind, said.code), said._replace(device=None, of_gpu=False)
        forms, form = self._faults.setdefault(key, {}), _form(said)
        if form not in forms and len(forms) >= _MOST_FORMS:
            form = "Fatal" in said.text or " fatal" in said.text
        bursts = forms.setdefault(form, [])
        if bursts and self._continues(bursts[-1], host, place):
            burst = bursts[-1]
            burst.count += count
            if burst.last.precedes(place):
                burst.last, burst.said = place, said if said.code == 154 else burst.said
            elif place.precedes(burst.first):
                burst.first = place
            burst.said = burst.said._replace(of_gpu=True) if said.of_gpu and not burst.said.of_gpu else burst.said
            return
        bursts.append(_Burst(said, place, place, count))
        if said.rule.wraps and said.rule.kind != "version_mismatch":
            self._unfinished[host] = bursts[-1]
        if len(bursts) > _MOST_BURSTS:
            bursts.sort(key=lambda burst: (burst.last.date_s, burst.last.line))
            bursts[0].count += bursts.pop(1).count  # the oldest stands for those that are dropped

    def _continues(self, burst: _Burst, host: str | None, place: _Place) -> bool:
        if max(self._restart_line.get(host, -1), self._restart_line.get(None, -1)) > burst.last.line:
            return False
        return not (place.time and burst.last.time) or abs(place.time[0] - burst.last.time[0]) <= _BURST_S

    def _followed(self, place: _Place, host: str | None, names: tuple[str, ...], device: str | None) -> bool:
        """Whether one of these marks comes later, for the whole host or for this device."""
        for name in names:
            for by_host in (self._marks.get((name, where), {}) for where in {None, device or ""}):
                hosts = (host, None) if host else by_host
                if any(place.precedes(later) for each in hosts for later in by_host.get(each, ())):
                    return True
        return False

    def _last_time(self) -> _Time | None:
        """The log's last time, which is at its top if it runs backwards."""
        backwards = self._start and self._end and self._end.precedes(self._start)
        end = self._start if backwards else self._end
        return end.time if end else None

    def log(self, now_s: float | None = None) -> Log:
        """What has been found so far, with at least one server. Ages count from `now_s`, or from the log's end."""
        end: _Time | None = self._last_time() if now_s is None else (now_s, "utc")
        only = next(iter(self._hosts)) if len(self._hosts) == 1 else None
        found = [(key[0], burst) for key, forms in self._faults.items() for own in forms.values() for burst in own]
        cards = {(host, bus_id(burst.said.device)) for host, burst in found if burst.said.of_gpu} | {*self._uuids}
        gpus: dict[tuple[str | None, str | None], GpuLog] = {}
        servers: dict[str | None, ServerLog] = {}
        for host, burst in sorted(found, key=lambda pair: pair[1].first.line):
            event, bus = self._event(burst, host, end), bus_id(burst.said.device)
            if (host, bus) in cards:
                new = GpuLog(logged_by=host, bus=bus, uuid=self._uuids.get((host, bus)))
                _put(gpus.setdefault((host, bus), new), event)
            elif event.kind != "version_mismatch" or not event.restarted:
                _put(servers.setdefault(host or only, ServerLog(logged_by=host or only)), event)
        log = Log([*gpus.values()], [*servers.values()])
        if len(self._hosts) > 1:  # a central log: what it says of one host must not be laid on another
            for part in log.parts:
                part.host = part.logged_by
        log.servers = log.servers or [ServerLog(logged_by=only, host=log.gpus[0].host if log.gpus else None)]
        return log

    def _event(self, burst: _Burst, host: str | None, end: _Time | None) -> KernelEvent:
        said, last = burst.said, burst.last
        time_s, clock = burst.first.time or (None, "none")
        aged = end and last.time and end[1] == last.time[1] and end[0] >= last.time[0]
        return KernelEvent(
            kind=said.rule.kind,
            device=said.device,
            code=said.code,
            text=said.text,
            count=burst.count,
            time_s=time_s,
            clock=clock,
            lasted_s=abs(last.time[0] - time_s) if last.time and time_s is not None else 0.0,
            age_s=end[0] - last.time[0] if end and last.time and aged else None,
            restarted=self._followed(last, host, ("boot", *said.rule.until), said.device),
            recovered=self._followed(last, host, (said.rule.recovers,), said.device),
        )


def _put(part: GpuLog | ServerLog, event: KernelEvent) -> None:
    if isinstance(part, GpuLog) and event.kind == "xid":
        part.xids.append(XidEvent(**{name: getattr(event, name) for name in KernelEvent.__struct_fields__}))
    elif isinstance(part, ServerLog) and event.kind == "version_mismatch":
        part.mismatches.append(event.text)
    else:
        part.events.append(event)


def _form(said: KnownLine) -> object:
    """What sets a line apart from others of its kind and code, where that may change its meaning."""
    if said.rule.kind in _UNKNOWN:
        return re.sub(r"\w*\d\w*", "", said.text)
    if said.rule.kind == "sxid" or said.code in (13, 45, 74) or 144 <= said.code <= 150:
        return tuple(_SIGNIFICANT.findall(said.text))
    return said.rule.pattern


def _host(line: str) -> str | None:
    """Who logged a line. A machine calls itself localhost until it has booted."""
    found = _SYSLOG.match(line) or (" kernel: " in line and _KERNEL_HOST.search(line[:LINE_CHARS]))
    return found[1] if found and found[1].partition(".")[0] != "localhost" else None

"""Reading any log: its source is told by its content, never by its name."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.core.files import MIB, parse_json, read_blocks, whole_lines
from wattline.core.prometheus import looks_like_scrape
from wattline.core.tables import Table, parse_table
from wattline.telemetry.logs import (
    amd,
    bug_report,
    burn,
    dmon,
    ibstat,
    ipmi,
    kernel_log,
    nccl,
    nvlink,
    redfish,
    smi_box,
    smi_query,
    topo,
)
from wattline.telemetry.logs.join import join_logs
from wattline.telemetry.logs.kernel_file import read_kernel_log
from wattline.telemetry.logs.log import Log, LogOptions, Port, ServerLog
from wattline.telemetry.logs.metrics import read_scrapes
from wattline.telemetry.logs.own import read_recorded
from wattline.telemetry.logs.ports import read_ports
from wattline.telemetry.logs.prometheus_range import is_answer, read_answer
from wattline.telemetry.logs.table import is_known, read_tables
from wattline.telemetry.reader import FILES

TABLE_LIMIT_MIB, TEXT_LIMIT_MIB, MOST_FILES, MOST_LINES = 4096, 256, 5000, 10_000_000
PART_CHARS = 8 * MIB  # a long table is read in parts, so that only its numbers are ever held whole
_HEAD_CHARS = 2**16
_MARKUP = re.compile(r"(?m)\x1b\[[\d;]*m|\0|^```\w*$")  # a terminal's colours, padding, and a pasted block's fence
_PROMPT = r"(?:\[?[\w.-]+@[\w.-]+[: ][^\n$#]{0,200}[$#]|\$)"
_COMMAND, _LAST_PROMPT = re.compile(rf"\A\s*{_PROMPT} .*\n"), re.compile(rf"\s*{_PROMPT}\s*")
_SMI_HEADER = re.compile(r"(temperature|utilization)\.gpu|power\.draw|memory\.used")
_COMPLAINTS = ("version mismatch", "device handle for", "NVIDIA-SMI has failed")
# What Wattline itself writes in and beside a recording, and hidden files.
_RECORDED = re.compile(
    "|".join([*map(re.escape, FILES), r"bmc\.csv|dmon\.txt|nvidia-smi(\.csv|-q\.xml)|passport.*\.json|.*\.html|\..*"])
)
_Reader = Callable[[str, str, LogOptions], Log]


def read_logs(paths: Sequence[Path], options: LogOptions | None = None, more: Sequence[Log] = ()) -> Log:
    """The files and folders, and any logs read elsewhere, joined. Each of several folders is one machine."""
    options = options or LogOptions()
    folders = [path for path in paths if os.path.isdir(path)]  # noqa: PTH112 (Path.is_dir raises on a long name)
    logs = list(more)
    for path in dict.fromkeys(paths):
        found = _read_folder(path, options) if path in folders else [read_file(path, options)]
        if path in folders and len(folders) > 1:
            parts = [part for log in found for part in log.parts]
            host = next((part.host for part in parts if part.host), path.resolve().name)
            for part in parts:
                part.host = part.host or host
        logs += found
    return join_logs(logs, options.utc_offset_s)


def _from(log: Log, path: Path) -> Log:
    for part in log.parts:
        part.sources = [str(path)]
    return log


def _is_recording(folder: Path) -> bool:
    """A telemetry.csv with none of a recording's other files may be anyone's table."""
    others = {*FILES, "nvidia-smi-q.xml"} - {"telemetry.csv"}
    if (folder / "telemetry.csv").exists() and any((folder / name).exists() for name in others):
        return True
    return any(any(folder.glob(f"{inside}/telemetry.csv")) for inside in ("gpu*", "recording", "recording/gpu*"))


def _read_or_skip(file: Path, options: LogOptions) -> Log:
    try:
        return replace(read_file(file, options), folder=file.parent)
    except UserError as error:
        return Log(notes=[f"Skipped: {error}"])


def _read_folder(folder: Path, options: LogOptions) -> list[Log]:
    if _is_recording(folder):
        beside = (file for file in sorted(folder.iterdir()) if file.is_file() and not _RECORDED.fullmatch(file.name))
        recorded = replace(_from(read_recorded(folder), folder), folder=folder)
        return [recorded, *(_read_or_skip(file, options) for file in beside)]
    files: list[Path] = []
    ports: list[Port] = []
    for place, subfolders, names in os.walk(folder):
        if found := read_ports(Path(place)):  # /sys/class/infiniband, or a copy of it
            ports += [replace(port, time_s=None) for port in found]
            subfolders[:] = [name for name in subfolders if not Path(place, name, "ports").is_dir()]
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [file for name in sorted(names) if (file := Path(place, name)).is_file() and name[0] != "."]
        if len(files) > MOST_FILES:
            raise UserError(f"{folder} holds more than {MOST_FILES:,} files; name the logs themselves")
    logs = [_read_or_skip(file, options) for file in files]
    logs += [_from(Log(servers=[ServerLog(ports=ports)]), folder)] if ports else []
    if not any(log.gpus or log.servers for log in logs):
        raise UserError(f"{folder} holds no log that Wattline reads" + (f". {logs[0].notes[0]}" if logs else ""))
    return logs


def read_file(path: Path, options: LogOptions) -> Log:
    """One file as it stands: `join_logs` puts its rows in order."""
    where, notes, said = str(path), list[str](), kernel_log.KernelScan()
    rest = (block.replace("\xa0", " ") for block in read_blocks(path, TABLE_LIMIT_MIB))  # as a web page has spaces
    first = next(rest, "")
    head, blocks = _without_prompts(_MARKUP.sub("", first[:_HEAD_CHARS])), itertools.chain([first], rest)
    if not head.strip():
        raise UserError(f"{path} is empty")
    if bug_report.MARK.search(head):
        read_section = partial(_read_section, where=where, options=options)
        return _from(bug_report.read_bug_report(_plain(_whole(blocks, path)), where, read_section), path)
    if reader := _tool_reader(head) or (not _is_kernel_log(head) and _other_reader(head)):
        text = _without_prompts(_MARKUP.sub("", _whole(_counted(blocks, path), path)))
        log = reader(text, where, options)
        if reader not in (_read_json, read_scrapes):
            said.feed(text)
            if reader is not ibstat.read_port_listing and (ports := ibstat.MARK.search(text)):
                log.servers += ibstat.read_port_listing(text[ports.start() :], where, options).servers
        return _from(_with_messages(log, said.log()), path)
    if _is_kernel_log(head) or (
        not _is_table(head) and (kernel_log.is_syslog(head) or kernel_log.tells_of_a_fault(head))
    ):
        return _from(read_kernel_log(map(_plain, whole_lines(blocks, where, PART_CHARS)), where), path)
    parts = _listening(map(_plain, whole_lines(_counted(blocks, path), where, PART_CHARS)), said)
    if amd.is_csv(head):
        log = amd.read_csv(_tables(map(amd.plain_clocks, parts), where, options, notes), where, options)
    else:
        tables = dmon.tables(parts, where) if dmon.is_dmon(head) else _tables(parts, where, options, notes)
        log = read_tables(_one_ahead(tables), where, options)
    log.notes += notes
    return _from(_with_messages(log, said.log()), path)


def _plain(text: str) -> str:
    return _MARKUP.sub("", text) if "\x1b" in text or "\0" in text else text  # the pattern is slow


def _without_prompts(text: str) -> str:
    """What a command printed, of a copy from the terminal."""
    above, _, last = text.rstrip().rpartition("\n")
    return _COMMAND.sub("", f"{above}\n" if _LAST_PROMPT.fullmatch(last) else text)


def _listening(parts: Iterator[str], said: kernel_log.KernelScan) -> Iterator[str]:
    """A loop around nvidia-smi prints an error for its rows once a card is lost, or the driver has been upgraded."""
    for text in parts:
        for complaint in _COMPLAINTS if "h" in text else ():  # which each has, and nvidia-smi's rows seldom do
            if (at := text.find(complaint)) >= 0:
                said.feed(text[text.rfind("\n", 0, at) + 1 : at + 2000].rpartition("\n")[0])
        yield text


def _with_messages(log: Log, said: Log) -> Log:
    """A tool's readings, with the errors that it printed among them, or the kernel's lines that were pasted there."""
    by_bus = {gpu.bus: gpu for gpu in log.gpus}
    for gpu in said.gpus:
        if known := by_bus.get(gpu.bus):
            known.xids, known.events = known.xids + gpu.xids, known.events + gpu.events
        else:
            log.gpus.append(gpu)
    log.servers += [server for server in said.servers if server.events or server.mismatches]
    return log


def _read_section(text: str, where: str, options: LogOptions) -> Log | None:
    head = text[:_HEAD_CHARS]
    reader = _tool_reader(head) or _link_reader(head)
    return reader(text, where, options) if reader and reader not in (_read_json, amd.read_amd) else None


def _one_ahead(tables: Iterator[Table]) -> Iterator[Table]:
    """Arrow lets go of the interpreter, so the next part is split while this one is turned into numbers."""
    with ThreadPoolExecutor(1) as pool:
        table = next(tables, None)
        while table is not None:
            coming = pool.submit(next, tables, None)
            yield table
            table = coming.result()


def _tool_reader(head: str) -> _Reader | None:
    """Of the tools whose output cannot be mistaken, even with a kernel's lines beside it."""
    tests: tuple[tuple[object, _Reader], ...] = (
        (amd.is_amd(head), amd.read_amd),
        (re.match(r'\s*(\{\s*["}]|\[\s*\{)', head), _read_json),
        ("<nvidia_smi_log" in head, smi_query.read_xml),
        (smi_query.TEXT_MARK.search(head), smi_query.read_text_query),
        (smi_box.BANNER.search(head), smi_box.read_box),
        (burn.MARK.search(head), burn.read_burn),
        (nccl.MARK.search(head), nccl.read_nccl),
        (ibstat.MARK.search(head), ibstat.read_port_listing),
    )
    return next((reader for fits, reader in tests if fits), None)


def _link_reader(head: str) -> _Reader | None:
    return nvlink.read_nvlink if nvlink.LISTED_GPU.search(head) else topo.read_topo if topo.ROW.search(head) else None


def _other_reader(head: str) -> _Reader | None:
    return _link_reader(head) or (
        ipmi.read_ipmi if ipmi.is_ipmi(head) else read_scrapes if looks_like_scrape(head) else None
    )


def _is_kernel_log(head: str) -> bool:
    return kernel_log.is_kernel_log(head) and not _SMI_HEADER.search(head)


def _is_table(head: str) -> bool:
    titles = re.split(r"[,;\t]", head.lstrip()[:1000].partition("\n")[0])
    return bool(_SMI_HEADER.search(head)) or dmon.is_dmon(head) or (len(titles) > 1 and any(map(is_known, titles)))


def _read_json(text: str, where: str, options: LogOptions) -> Log:
    data = parse_json(text, where)
    if is_answer(data):
        return read_answer(data, where)
    if redfish.is_redfish(data):
        return redfish.read_redfish(data)
    hint = "; give a passport with --passport" if isinstance(data, dict) and "ceilings" in data else ""
    raise UserError(
        f"{where} is JSON, but neither a Redfish resource, an answer of Prometheus nor an AMD tool's output{hint}"
    )


def _counted(blocks: Iterator[str], path: Path) -> Iterator[str]:
    lines = 0
    for block in blocks:
        if (lines := lines + block.count("\n")) > MOST_LINES:
            raise UserError(f"{path} has more than the limit of {MOST_LINES:,} lines; split it")
        yield block


def _whole(parts: Iterator[str], path: Path) -> str:
    kept: list[str] = []
    for part in parts:
        kept.append(part)
        if sum(map(len, kept)) > TEXT_LIMIT_MIB * MIB:
            raise UserError(f"{path} is larger than the limit of {TEXT_LIMIT_MIB} MiB for this kind of log; split it")
    return "".join(kept)


def _tables(parts: Iterator[str], where: str, options: LogOptions, notes: list[str]) -> Iterator[Table]:
    """Each part as a table of its own, under the first part's header."""
    names = [name.strip() for name in options.columns if "=" not in name]
    header, lines = "", 0
    for text in parts:
        if _ends_inside_a_cell(text):
            text = text[: text.rfind("\n") + 1]
            notes.append(f"{where}: the last row is cut short, and was skipped")
        if lines and text.isspace():
            continue
        table = parse_table(header + text, where, names, lenient=True)
        table.rows += lines - bool(header)
        if not lines:
            found = [column.name for column in table.columns]
            if names and found[: len(names)] == names != found:
                raise UserError(f"{where} has {len(found)} columns, and --columns names {len(names)}")
            titled = (line for line in text[:_HEAD_CHARS].splitlines() if all(name in line for name in found[:3]))
            header = next((f"{line}\n" for line in titled), "")
        lines += text.count("\n")
        yield table


def _ends_inside_a_cell(text: str) -> bool:
    """Whether a last line that has no line end also lacks the unit, or the digits, that the lines above end with."""
    *above, last = text[-20_000:].splitlines()[-4:] or [""]
    if text.endswith("\n") or len(above) < 3:
        return False
    numbers = [float(cell[1]) for line in (*above, last) if (cell := re.search(r", (\d{1,9}(\.\d*)?)$", line))]
    if len(numbers) == 4 and 0 < numbers[3] < min(numbers[:3]) / 8 and "." not in last.rpartition(" ")[2]:
        return True
    endings = [re.search(r"( [A-Za-z%]+|0x[0-9A-Fa-f]{16})$", line) for line in (*above, last)]
    shapes = [ending and re.sub(r"0x.*", "0x", ending[0]) for ending in endings]
    return bool(shapes[0]) and shapes[0] == shapes[1] == shapes[2] != shapes[3]

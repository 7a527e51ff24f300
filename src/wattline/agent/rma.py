"""The evidence that a vendor asks for before it takes a card back, in one archive and without credentials."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

import wattline
from wattline.agent.check import NodeCheck, NodeReadings
from wattline.core.errors import UserError
from wattline.core.files import MIB, DamagedArchiveError, read_blocks, whole_lines
from wattline.core.outputs import to_json
from wattline.core.text import MASK, mask_secrets, printable
from wattline.telemetry.logs.local_node import read_kmsg
from wattline.telemetry.logs.log import GpuLog

VERSION = 1
DMI = Path("/sys/class/dmi/id")
LOGS = (Path("/var/log/fabricmanager.log"), Path("/proc/driver/nvidia/version"))
COMMANDS = {  # none changes anything
    "nvidia-smi-q.txt": "nvidia-smi -q",
    "nvidia-smi-q.xml": "nvidia-smi -q -x",
    "nvlink-status.txt": "nvidia-smi nvlink --status",
    "nvlink-errors.txt": "nvidia-smi nvlink --errorcounters",
    "topology.txt": "nvidia-smi topo -m",
    "amd-smi-static.txt": "amd-smi static",
    "amd-smi-metric.txt": "amd-smi metric",
    "lspci.txt": "lspci -D -nn -vvv",
    "ibstat.txt": "ibstat",
    "bmc-events.txt": "ipmitool sel elist",
    "bmc-sensors.txt": "ipmitool sdr elist",
    "kernel-previous-boot.log": "journalctl --dmesg --boot=-1 --output=short-iso --no-pager",
}
BUG_REPORT = "nvidia-bug-report.sh"
COMMAND_S, BUG_REPORT_S, LIMIT_MIB, MOST_FILES = 60.0, 900.0, 512, 1000
_SERVER = ("sys_vendor", "product_name", "product_serial", "bios_version")
_COUNTERS = ("ecc_uncorrected", "ecc_corrected", "remapped_uncorrectable", "remapped_correctable", "pcie_replays")
_PRIVATE_KEY = re.compile(r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END |\Z)")


class RmaGpu(Struct, frozen=True, kw_only=True):
    index: int | None
    name: str | None
    serial: str | None
    uuid: str | None
    bus: str | None
    driver: str | None
    counters: dict[str, int]


class PackedFile(Struct, frozen=True):
    name: str
    bytes: int
    sha256: str
    masked: int  # places


class RmaPack(Struct, frozen=True, kw_only=True):
    format: str = "wattline-rma"
    version: int = VERSION
    path: str
    time: str
    wattline: str
    server: dict[str, str]
    gpus: list[RmaGpu]
    check: NodeCheck
    files: list[PackedFile]
    missing: list[str]  # what could not be collected, and why


class _Archive:
    """Only text goes in, and all of it through the mask."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped, self.files, self.missing = zipped, list[PackedFile](), list[str]()

    def add(self, name: str, blocks: Iterable[str]) -> None:
        digest, size, masked = hashlib.sha256(), 0, 0
        parts = whole_lines(blocks, name, MIB)
        first = next(parts, "")  # a file that is not text is refused here, before it has an entry
        info = zipfile.ZipInfo(name, time.localtime()[:6])
        info.compress_type = zipfile.ZIP_DEFLATED
        with self._zipped.open(info, "w") as entry:
            try:
                while part := first or next(parts, ""):
                    first, text = "", mask_secrets(_PRIVATE_KEY.sub(rf"\1{MASK}", part))
                    masked += text.count(MASK) - part.count(MASK)
                    size += entry.write(data := text.encode(errors="replace"))
                    digest.update(data)
            except UserError as error:
                self.missing.append(f"the end of {name}: {error}")
        self.files.append(PackedFile(name, size, digest.hexdigest(), masked))

    def add_file(self, name: str, path: Path) -> None:
        try:
            self.add(name, self._blocks(name, path))
        except UserError as error:
            self.missing.append(f"{name}: {error}")

    def _blocks(self, name: str, path: Path) -> Iterator[str]:
        try:
            yield from read_blocks(path, LIMIT_MIB)
        except DamagedArchiveError:  # as from a report that hung, whose start is what the vendor needs
            self.missing.append(f"the end of {name}: it was cut short")


def pack(
    folder: Path,
    check: NodeCheck,
    readings: NodeReadings,
    kernel_log: Path,
    attached: Sequence[Path],
    bug_report: bool,
    describe: Callable[[RmaPack], str],
    progress: Callable[[str], None],
) -> RmaPack:
    """The archive has a new name, so that evidence from before a restart is never replaced."""
    files, now = _listed(attached), datetime.now(UTC)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rma-", dir=folder) as scratch:
        draft = Path(scratch, "draft.zip")
        with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED) as zipped:
            archive = _Archive(zipped)
            try:
                archive.add("kernel.log", [read_kmsg(kernel_log)])
            except OSError as error:
                archive.missing.append(f"kernel.log: {kernel_log} cannot be read ({error.strerror}); run as root")
            _run_all(archive, Path(scratch), bug_report, progress)
            for name, file in [*((log.name, log) for log in LOGS if log.exists()), *files]:
                archive.add_file(name, file)
            stem = f"rma-{re.sub(r'[^A-Za-z0-9.-]', '_', check.node)}-{now:%Y%m%dT%H%M%SZ}"
            names = (folder / f"{stem}{f'-{number}' * (number > 1)}.zip" for number in itertools.count(1))
            result = RmaPack(
                path=str(next(name for name in names if not name.exists())),
                time=now.isoformat(timespec="seconds"),
                wattline=wattline.__version__,
                server=_server(),
                gpus=[*map(_gpu, readings.gpus)],
                check=check,
                files=[*archive.files],
                missing=[printable(mask_secrets(each)) for each in archive.missing],
            )
            archive.add("README.txt", [describe(result)])
            archive.add("summary.json", [to_json(result)])
        draft.chmod(0o600)
        draft.rename(result.path)
    return result


def _listed(attached: Sequence[Path]) -> list[tuple[str, Path]]:
    """Each file under a name of its own. A folder's hidden files and links are left out, as nobody chose them."""
    found: dict[str, Path] = {}
    for given in attached:
        if not given.exists():
            raise UserError(f"there is no {given} to attach")
        inside = (path.relative_to(given) for path in sorted(given.rglob("*")) if not path.is_symlink())
        visible = (path for path in inside if not any(part.startswith(".") for part in path.parts))
        for path in (path for path in visible if (given / path).is_file()) if given.is_dir() else [Path()]:
            name = printable(Path(given.resolve().name, path).as_posix()).removesuffix(".gz")
            found[f"attached/{len(found)}-{name}" if f"attached/{name}" in found else f"attached/{name}"] = given / path
            if len(found) > MOST_FILES:
                raise UserError(f"more than {MOST_FILES:,} files are attached; name the logs themselves")
    return list(found.items())


def _run_all(archive: _Archive, scratch: Path, bug_report: bool, progress: Callable[[str], None]) -> None:
    """At once, as each may hang on a broken card."""
    commands = {name: line.split() for name, line in COMMANDS.items()} | (
        {BUG_REPORT: [BUG_REPORT]} if bug_report else {}
    )
    absent = dict.fromkeys(words[0] for words in commands.values() if not shutil.which(words[0]))
    archive.missing += [f"the output of {', '.join(absent)}: not installed"] if absent else []
    running, start_s = {}, time.monotonic()
    try:
        for name, words in commands.items():
            if words[0] not in absent:
                with (scratch / name).open("xb") as output:
                    running[name] = subprocess.Popen(
                        words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=scratch, process_group=0
                    )
        for name, process in running.items():
            most_s, line = BUG_REPORT_S if name == BUG_REPORT else COMMAND_S, " ".join(commands[name])
            if name == BUG_REPORT:
                progress(f"Waiting for {BUG_REPORT}, which can take minutes.")
            try:
                if status := process.wait(max(start_s + most_s - time.monotonic(), 0.01)):
                    archive.missing.append(f"some of `{line}`: it ended with status {status}")
            except subprocess.TimeoutExpired:
                archive.missing.append(f"some of `{line}`: it did not end in {most_s:g} s")
    finally:
        for process in running.values():
            if process.poll() is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
    for name in running:
        report = next(scratch.glob("nvidia-bug-report.log*"), None) if name == BUG_REPORT else None
        archive.add_file("nvidia-bug-report.log" if name == BUG_REPORT else name, report or scratch / name)


def _server() -> dict[str, str]:
    found = {"kernel": os.uname().release}
    for name in _SERVER:
        with contextlib.suppress(OSError):  # the serial is for root alone
            found[name] = printable((DMI / name).read_text(errors="replace").strip())
    return found


def _gpu(gpu: GpuLog) -> RmaGpu:
    counters = {name: int(value) for name in _COUNTERS if (value := gpu.series.last(name)) is not None}
    about = {name: getattr(gpu, name) for name in ("index", "name", "serial", "uuid", "bus", "driver")}
    return RmaGpu(**about, counters=counters)

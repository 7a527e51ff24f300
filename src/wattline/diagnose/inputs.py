"""From what a user names to a log, and from a log back into a passport's wear."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.core.quantities import parse_duration_s
from wattline.diagnose.sensors import sensor_findings
from wattline.diagnose.verdict import passport_owner
from wattline.passport.record import Passport
from wattline.passport.store import BUNDLED_FOLDER, FILE, read_passport, update_passport
from wattline.passport.wear import Ageing, ageing, with_readings
from wattline.telemetry.logs.log import Log, Series


def parse_until_s(text: str) -> float:
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise UserError(
            f"--until {text!r} is not a time; write it as 2026-01-31T14:05Z (UTC, unless it has an offset)"
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def parse_watch_s(text: str) -> float:
    seconds = parse_duration_s(text, "--watch")
    if seconds > 3600:
        raise UserError("--watch takes up to 1h; for longer, use `wattline record` and give its folder here")
    return seconds


def add_wear(passports: Sequence[str], log: Log) -> list[tuple[Path, Ageing]]:
    """Add each card's part of a log to its passport file, and return its ageing so far. Nothing is half done."""
    if not passports:
        raise UserError("--save-wear adds to a passport; name the card's with --passport")
    readings = []
    for path in (Path(name, FILE) if Path(name).is_dir() else Path(name) for name in passports):
        if not path.is_file() or BUNDLED_FOLDER in path.resolve().parents:
            raise UserError(f"--save-wear needs a passport file of your own, and {path} is not one")
        passport = read_passport(path)
        gpu = log.gpus[passport_owner(passport, log.gpus)]
        if gpu.series.clock == "none" or "temp_c" not in gpu.series:
            raise UserError(f"wear needs temperatures with dates, so that no hour counts twice; {gpu.label} has none")
        if any(found.kind == "stuck_sensor" for found in sensor_findings(gpu, [])):
            raise UserError(f"a sensor of {gpu.label} is stuck in this log, so its wear was not saved")
        readings.append((path, gpu.series))
    return [(path, ageing(update_passport(path, partial(_worn, series)).wear)) for path, series in readings]


def _worn(series: Series, passport: Passport) -> Passport:
    return replace(passport, wear=with_readings(passport.wear, series.time_s, series["temp_c"]))

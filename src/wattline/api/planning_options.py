"""The options that the planning commands share, and how people type them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from wattline.api import Argument, Option, listed
from wattline.core.errors import UserError
from wattline.core.files import convert
from wattline.passport.datasheets import DATASHEETS
from wattline.planning.plan_folder import planned_gpu
from wattline.planning.plan_record import Plan, read_plan
from wattline.planning.question import CURRENT_SETTINGS, Current, Gpu, same_gpu
from wattline.serving.prices import Price, owned, rented
from wattline.workload.model import Model

T = TypeVar("T")
Name: TypeAlias = str | os.PathLike[str]  # a bundled name, or a path
Names: TypeAlias = Name | Sequence[Name]
Share: TypeAlias = str | float  # "95%" or 0.95
Dollars: TypeAlias = str | float | Sequence[str | float] | Mapping[str, float]  # for every GPU, or by GPU

MODEL_HELP = "A config.json, its folder, a Hugging Face id or a bundled name."
ModelArgument = Annotated[Name | Model, Argument(help=MODEL_HELP)]
Rent = Annotated[Dollars, Option(metavar="[GPU=]USD", help="Rent of a GPU-hour.")]
Capital = Annotated[Dollars, Option(metavar="[GPU=]USD", help="Or the price of owning one.")]
Years = Annotated[float, Option(help="Over which that is written off.")]
Electricity = Annotated[float, Option(metavar="USD", help="A kWh, for owned GPUs.")]
Pue = Annotated[float, Option(help="The facility's watts for each of an owned GPU's.")]


def choice(text: str, kind: Any, flag: str) -> Any:
    """One of the words of a Literal type."""
    if (word := text.strip().lower()) not in get_args(kind):
        raise UserError(f"{flag} {text!r} is not one of {', '.join(get_args(kind))}")
    return word


def choices(words: str | Sequence[str], kind: Any, flag: str) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(choice(word, kind, flag) for word in listed(words)))


def texts(values: object) -> list[str]:
    """An option's one value or several."""
    return [str(value) for value in (values if isinstance(values, list) else [values])]


def numbers(values: object, kind: type[T], flag: str) -> tuple[T, ...]:
    return tuple(convert(value, kind, f"{flag} {value!r}") for value in dict.fromkeys(listed(texts(values))))


def parse_count(value: str | float, flag: str) -> int:
    """A count written as 2M, 1.5B, 1e9 or 250,000."""
    spelled = re.sub(r"[,_](?=\d{3}(?!\d))", "", str(value).strip().lower())
    if re.fullmatch(r"\d{1,3}\.\d{3}", spelled):
        raise UserError(f"{flag} {value!r} is ambiguous: write {spelled.replace('.', '')} or {float(spelled):.0f}")
    if match := re.fullmatch(r"(\d{1,16}(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbt]?)", spelled):
        count: float = float(match[1]) * 1000 ** ["", "k", "m", "b", "t"].index(match[2])
        if count >= 1:
            return round(count)
    raise UserError(f"{flag} {value!r} is not a count; write it as 250000, 2M or 1.5B")


def priced_gpus(
    gpus: object, rents: object, capitals: object, years: float, usd_per_kwh: float, pue: float
) -> tuple[Gpu, ...]:
    """The GPUs with their prices. A price is "GPU=DOLLARS", or "DOLLARS" for those that have none of their own."""
    names = [part for name in texts(gpus) for part in ([name] if os.path.exists(name) else listed(name) or [name])]  # noqa: PTH110
    if "all" in names:
        others = [name for name in DATASHEETS if not any(same_gpu(name, given) for given in names)]
        names = [name for name in names if name != "all"] + others
    prices: dict[str | None, Price] = {}
    for flag, amounts in (("--price", rents), ("--capital", capitals)):
        for text in texts(amounts):
            name, _, amount = text.rpartition("=")
            owner = next((gpu for gpu in names if same_gpu(gpu, name)), None) if name else None
            if name and owner is None:
                raise UserError(f"{flag} {text!r} names a GPU that is not among the --gpu options")
            if owner in prices:
                raise UserError(f"{flag} {text!r} prices a GPU twice; give each one either --price or --capital, once")
            usd = convert(re.sub(r"^\$|,(?=\d{3}(?!\d))", "", amount.strip()), float, f"{flag} {text!r}")
            prices[owner] = rented(usd) if flag == "--price" else owned(usd, years, usd_per_kwh, pue)
    if not names:
        raise UserError("name at least one GPU with --gpu")
    return tuple(Gpu.load(name, prices.get(name, prices.get(None))) for name in dict.fromkeys(names))


def parse_current(current: Name | Plan) -> Current:
    """An earlier plan, its file or its folder; or settings such as "replicas=4,tp=2,weights=fp8"."""
    if isinstance(current, Plan):
        return _as_current(current, None)
    text = os.path.expanduser(current)  # noqa: PTH111 (Path's raises on an unknown user)
    if "=" not in text or text.endswith(".json") or os.path.exists(text):  # noqa: PTH110
        return _as_current(read_plan(Path(text)), Path(text))
    pairs = [part.partition("=") for part in listed(text)]
    settings = {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
    if len(settings) < len(pairs):
        raise UserError(f"--current {text!r} gives a setting twice; give each one once")
    return convert(settings, Current, "--current")


def _as_current(plan: Plan, path: Path | None) -> Current:
    if (best := plan.best) is None:
        raise UserError("the --current plan has no fleet to compare with; describe yours, as in replicas=4,tp=2")
    return Current(
        replicas=best.replicas,
        spares=best.spares,
        gpu=planned_gpu(path, best) if path else best.gpu,
        routing=best.routing,
        prefill=best.prefill,
        price=best.price,
        **{key: getattr(best.setup, key) for key in CURRENT_SETTINGS},
    )

"""How far to trust a serving prediction: the errors on left-out runs of its kind, and more where there are none."""

import math

from msgspec import Struct

from wattline.core.estimate import Basis
from wattline.passport.record import Passport
from wattline.physics.card import Card
from wattline.serving.calibration.coefficients import coefficients
from wattline.serving.configuration import NODE_GPUS, Configuration, domain_gpus, over_pcie
from wattline.serving.cost.cooling import runs_hot
from wattline.serving.engines import POLICIES, graph_tokens, policy_of
from wattline.workload.model import Model

_SMALL_MODEL = 2e9  # active parameters
# What no measured run covers adds these spreads, in quadrature. They are judgements, not measurements.
_UNMEASURED_KERNELS = 0.3
_UNMEASURED_MODEL = 0.3
_UNMEASURED_FEATURE = 0.15
_PLUGIN = 0.05


class Trust(Struct, frozen=True):
    """Spreads are half a 90% interval, on a log scale."""

    time_spread: float  # of every step
    ttft_spread: float  # in a closed loop, where it also depends on how the clients fall into step
    power_spread: float
    basis: Basis
    engine_runs: int  # measured runs of this engine that predictions were checked against
    gpu_runs: int  # of those, on this kind of GPU
    like_runs: int  # of those, with this model, precision and tensor parallelism
    caveats: tuple[str, ...]
    tpot_spread: float = 0.0  # in a closed loop, as for TTFT


def kind_of_case(model: Model, passport: Passport, config: Configuration) -> str:
    """The class of left-out runs whose errors apply."""
    family, architecture = "sparse" if model.experts else "dense", passport.card.architecture or "hopper"
    if config.engine == "wattline":
        return "Wattline's engine"
    if architecture.startswith("cdna"):
        return "AMD"
    # Where we ran the engine ourselves every setting is known, and the error is the model's own.
    ours = config.engine == "vllm" and policy_of(config.engine, config.engine_version).overlaps and config.gpus == 1
    if ours and architecture == "hopper" and passport.source == "measured":
        return f"vLLM on one Hopper GPU, bound by the {'host' if _on_host(model, passport.card, config) else 'GPU'}"
    return f"{family}, published runs"


def _on_host(model: Model, card: Card, config: Configuration) -> bool:
    """Whether the CPU's speed, which differs between machines, decides much of a step's time.

    Experts take many launches, unless CUDA graphs hold every step. Other kinds of attention do so in any case.
    """
    graphed = graph_tokens(model, card, config) >= config.max_step_tokens
    in_graphs = model.experts and graphed and all(attn.kind == "attention" for attn in model.attention)
    return model.active_parameters < _SMALL_MODEL or not (model.is_plain or in_graphs)


def trust(model: Model, passport: Passport, config: Configuration, *, disaggregated: bool = False) -> Trust:
    fitted, card, own = coefficients(), passport.card, config.engine == "wattline"
    runs = [run for run in fitted.runs if run.engine == config.engine]
    on_gpu = [run for run in runs if run.gpu == passport.product]
    like = [r for r in on_gpu if (r.parameters, r.weights, r.tp) == (model.parameters, config.weights, config.tp)]
    spreads = fitted.spreads[kind_of_case(model, passport, config)]

    doubts = [(_UNMEASURED_MODEL, f"{model.name} is approximate: {reason}") for reason in model.approximate]
    if own and config.weights not in card.own_kernels:
        unknown = f"the passport of {passport.name} has no rates of Wattline's kernels, so a library's stand in"
        doubts.append((_UNMEASURED_KERNELS, unknown))
    if runs_hot(card, config.power_limit_w):
        doubts.append((_UNMEASURED_FEATURE, "heat slows this card under load, by an amount that is extrapolated"))
    if (drafts := config.speculation) and drafts.mtp:
        gain = f"{drafts.tokens_per_step:.2g} tokens a step"
        doubts.append(
            (_UNMEASURED_FEATURE, f"multi-token prediction is taken to give {gain}, which varies with the text")
        )
    if config.plugin:
        doubts.append((_PLUGIN, "Wattline's plug-in was measured with vLLM 0.26 only, on one GPU at a time"))
    if disaggregated:
        doubts.append((_UNMEASURED_FEATURE, "disaggregated prefill and decode were checked on few runs, in TPOT only"))
    if NODE_GPUS < config.gpus <= domain_gpus(card):
        doubts.append(
            (_UNMEASURED_FEATURE, "published runs of replicas this wide in a rack were slower than predicted")
        )
    timed = (card.architecture or "hopper") in fitted.kernels.keys() | fitted.deratings
    unmeasured = {
        f"a GPU of the same architecture as the {passport.name}": not timed
        or not (card.architecture or passport.product),
        f"Wattline's engine on the {passport.name}": own and not on_gpu,
        "sparse attention": any(attn.top_k for attn in model.attention),
        "pipeline parallelism": config.pp > 1,
        "a replica that spans the network": config.gpus > domain_gpus(card),
        "speculative decoding": bool(config.speculation and not config.speculation.mtp),
        "a changed power limit": config.power_limit_w not in (None, card.power_limit_w),
        "tensor or expert parallelism over PCIe": config.stage_gpus > 1 and over_pcie(card.peer_link),
    }
    doubts += [
        (_UNMEASURED_FEATURE, f"no run that we could check has {what}") for what, used in unmeasured.items() if used
    ]
    added = math.hypot(*(spread for spread, _ in doubts))
    caveats = [caveat for _, caveat in doubts]
    if config.engine in ("sglang", "trtllm"):
        caveats.append(f"the host costs of {POLICIES[config.engine].title} rest on other people's published runs")
    basis: Basis = "extrapolated" if doubts else "estimated"
    if passport.source == "datasheet":
        basis = "datasheet"
        caveats.append(f"the passport of {passport.name} comes from its datasheet, not from a measurement")
    if passport.stale:
        caveats.append(f"this {passport.name} has drifted from its passport; run `wattline assess` on it again")
    # The left-out runs include cards known only by their datasheets, of the architectures that were timed.
    card_spread = 0.0 if timed and passport.source == "datasheet" else passport.accuracy.time_spread
    return Trust(
        time_spread=math.hypot(max(spreads.steps, card_spread), added),
        tpot_spread=math.hypot(max(spreads.tpot, spreads.steps, card_spread), added),
        ttft_spread=math.hypot(spreads.ttft, added),
        power_spread=math.hypot(spreads.power, passport.accuracy.power_spread * (basis == "datasheet"), added / 2),
        basis=basis,
        engine_runs=sum(run.count for run in runs),
        gpu_runs=sum(run.count for run in on_gpu),
        like_runs=sum(run.count for run in like),
        caveats=tuple(caveats),
    )

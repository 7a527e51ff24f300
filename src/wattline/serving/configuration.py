"""The configuration of one replica of a model."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.physics.card import Card, Interconnect
from wattline.workload.model import KvType, Model, Weights

Engine = Literal["vllm", "sglang", "trtllm", "wattline"]

NODE_GPUS = 8  # of a usual server
_TRAY_GPUS, _RACK_GPUS = 4, 72  # of an NVL72 rack
_FASTEST_PCIE_GB_S = 100.0


class Speculation(Struct, frozen=True):
    """`tokens` draft tokens a step, each accepted with probability `acceptance`, up to the first rejection."""

    tokens: int
    acceptance: float
    draft: Model | None = None  # none: a head of one layer, as in EAGLE
    mtp: bool = False  # that head is the model's own multi-token prediction layer

    @property
    def tokens_per_step(self) -> float:
        return sum(self.acceptance**taken for taken in range(self.tokens + 1))

    def drafter(self, model: Model) -> Model:
        if self.draft or not self.mtp:
            return self.draft or model.cut(1)
        return replace(model.cut(1), attention=(replace(model.attention[0], layers=1),))  # never a linear one


def own_drafts(tokens: int, acceptance: float | None = None) -> Speculation:
    """Multi-token prediction. Its layer was trained for one token, and each further use of it is accepted less often.

    By default a step gives 1.8 tokens with one draft, 2.2 with two and 2.4 with three. That is assumed, not measured.
    """
    return Speculation(tokens, round(0.6 + 0.2 / tokens, 2) if acceptance is None else acceptance, mtp=True)


class Configuration(Struct, frozen=True):
    """A replica on `dp` × `tp` × `pp` GPUs. With `ep`, the GPUs of a stage hold whole experts in that many groups.

    With `dp`, attention is data-parallel: each of so many ranks of `tp` GPUs has its own requests, batch limits and KV
    cache, and a copy of all weights but the routed experts. Those are spread over all ranks, which step together.
    """

    engine: Engine = "vllm"
    engine_version: str = ""
    weights: Weights = "bf16"
    kv: KvType = "bf16"
    tp: int = 1
    pp: int = 1
    ep: int = 1
    max_sequences: int = 256
    max_step_tokens: int = 8192
    max_length: int = 8192  # of prompt and output together
    memory_fraction: float | None = None  # in the engine's own sense; none: its default
    power_limit_w: float | None = None  # none: the card's own
    prefix_cache: bool = True
    speculation: Speculation | None = None
    dp: int = 1
    network_gbit_s: float = 400.0  # of each GPU, where the replica spans servers that NVLink does not join
    prefill_wait_steps: int = 0  # that a prompt may wait for others to share its step: see `sim/admission.py`
    kv_offload_gib: float = 0.0  # of host memory for each GPU, which keeps prefixes that leave its cache
    graph_tokens: int | None = None  # of vLLM's largest CUDA graph; none: its default
    plugin: bool = False  # vLLM runs on Wattline's kernels

    @property
    def stage_gpus(self) -> int:
        """That share each layer's experts."""
        return self.dp * self.tp

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp

    @property
    def queries(self) -> int:
        """Tokens of a sequence in a decode step."""
        return 1 + (self.speculation.tokens if self.speculation else 0)

    def describe(self) -> str:
        parallel = [f"{name} {size}" for name in ("dp", "tp", "pp", "ep") if (size := getattr(self, name)) > 1]
        limit = [f"{self.power_limit_w:.0f} W limit"] if self.power_limit_w else []
        drafts = self.speculation
        draft = [f"MTP {drafts.tokens}" if drafts.mtp else f"{drafts.tokens} drafted a step"] if drafts else []
        uncached = [] if self.prefix_cache else ["no prefix cache"]
        offloaded = [f"{self.kv_offload_gib:g} GiB a GPU offloaded"] if self.kv_offload_gib else []
        precision = f"{self.weights} weights", f"{self.kv} KV", *["Wattline's kernels"] * self.plugin
        return ", ".join([*parallel, *precision, *uncached, *offloaded, *draft, *limit])


def drafting_config(drafter: Model, config: Configuration) -> Configuration:
    """The model's own layer is stored and spread as its others are. Any other drafter has its own weights."""
    if config.speculation and config.speculation.mtp:
        return config
    return replace(config, weights=drafter.weights, pp=1, ep=config.ep if config.dp > 1 and drafter.experts else 1)


def over_pcie(link: Interconnect) -> bool:
    return link.gb_s < _FASTEST_PCIE_GB_S


def _in_rack(card: Card) -> bool:
    """A Blackwell that NVLink joins to its CPU is a GB200 or a GB300, which we take to be in an NVL72 rack."""
    return card.architecture == "blackwell" and not over_pcie(card.host_link)


def node_gpus(card: Card) -> int:
    """The GPUs under one operating system."""
    return _TRAY_GPUS if _in_rack(card) else NODE_GPUS


def domain_gpus(card: Card) -> int:
    """The GPUs that reach each other without the network: a server's, or a rack's."""
    return _RACK_GPUS if _in_rack(card) else NODE_GPUS


def nodes(card: Card, config: Configuration) -> int:
    return -(-config.gpus // node_gpus(card))


def splits(model: Model, tp: int) -> bool:
    """Whether engines can share each of the model's layers among `tp` GPUs."""
    return all(m.heads % tp == 0 and (m.kv_heads % tp == 0 or tp % m.kv_heads == 0) for m in model.attention)


def tp_sizes(model: Model, engine: Engine, weights: Weights, sizes: Iterable[int]) -> list[int]:
    """Those of these sizes of tensor parallelism that the engine can run the model at."""
    shared = (tp for tp in sizes if splits(model, tp) and (tp == 1 or engine != "wattline"))
    return [tp for tp in shared if not cuts_groups(model, weights, tp, ep=tp)]


def cuts_groups(model: Model, weights: Weights, tp: int, ep: int = 1, dp: int = 1) -> bool:
    """Whether a GPU's slice of some matrix would end inside a group or block of weights that share a scale.

    vLLM and SGLang do not start then, but for MXFP4, which they pad.
    """
    pairs = zip(model.stored_matrices(weights), model.stored_matrices(weights, tp, ep, dp), strict=True)
    return any(
        part % stored.group and not size % stored.group
        for (whole, stored), (sliced, _) in pairs
        if stored.group and stored.scheme != "mxfp4"
        for size, part in [(whole.k, sliced.k), (whole.n, sliced.n)][: 2 if stored.scheme == "fp8" else 1]
    )


def default_kv(model: Model) -> KvType:
    """The cache that the checkpoint asks for. DeepSeek-V4's attention kernels take only FP8."""
    return "fp8" if model.attention[0].kind == "compressed" else model.kv


def keeps_cache(card: Card, config: Configuration) -> bool:
    """Whether the engine can keep this type of KV cache on the card. For FP8, ours needs FP8 units; others, Ampere."""
    return config.kv != "fp8" or ("fp8" if config.engine == "wattline" else "bf16") in card.units


def check_config(model: Model, config: Configuration) -> None:
    """Refuse what the engine cannot run."""
    if config.engine == "wattline":
        _check_own_engine(model, config)
    if not splits(model, config.tp):
        sizes = ", ".join(str(tp) for tp in range(1, 2 * NODE_GPUS + 1) if splits(model, tp))
        raise UserError(
            f"the {model.heads} heads and {model.kv_heads} KV heads of {model.name} cannot be shared among "
            f"{config.tp} GPUs; use a tp of {sizes}"
        )
    if config.pp > model.layers:
        raise UserError(f"{model.name} has {model.layers} layers, too few for {config.pp} pipeline stages")
    if config.dp > 1 and model.experts is None:
        raise UserError(f"{model.name} has no experts for data-parallel ranks to share; use more replicas, and no dp")
    if config.dp > 1 and config.pp > 1:
        raise UserError("data-parallel attention in a pipeline is not modelled; use either dp or pp")
    if config.ep > 1 and (model.experts is None or config.stage_gpus % config.ep):
        raise UserError(
            f"an ep of {config.ep} takes a mixture of experts, and must divide {'dp × ' * (config.dp > 1)}tp"
        )
    if model.experts and model.experts.count % config.ep:
        raise UserError(
            f"the {model.experts.count} experts of {model.name} cannot be dealt evenly to {config.ep} groups of GPUs; "
            "use an ep, or a dp × tp, that divides their number"
        )
    if config.speculation and config.speculation.mtp and not model.mtp_layers:
        raise UserError(f"the config of {model.name} has no multi-token prediction layer")


def _check_own_engine(model: Model, config: Configuration) -> None:
    draft = config.speculation.draft if config.speculation else None
    models = [model, draft] if draft else [model]
    lacking = {
        **{
            f"dense models built like Llama, and {each.name} is not one": not (
                each.is_plain and each.gated and each.norms == 2
            )
            for each in models
        },
        f"a replica on one GPU, not on {config.gpus}": config.gpus > 1,
        f"bf16, w8a8, fp8 and w4a16 weights, not {config.weights}": config.weights in ("mxfp4", "nvfp4"),
        "a draft model (--draft), not a drafting head": bool(config.speculation and not config.speculation.draft),
    }
    if what := next((what for what, asked in lacking.items() if asked), None):
        raise UserError(f"Wattline's engine runs {what}; choose another --engine")

"""`plan_serving`, behind `wattline plan`."""

from collections.abc import Callable, Sequence
from typing import Annotated

from wattline.api import File, Files, Option, command, path, paths, schedule_options, traffic_options
from wattline.api import planning_options as shared
from wattline.api.planning_options import Name, Names, Share
from wattline.core.errors import UserError, about
from wattline.core.quantities import parse_duration_s, parse_share
from wattline.planning import plan_folder
from wattline.planning.plan_record import Plan
from wattline.planning.planner import Progress, make_plan
from wattline.planning.question import Objective, PlanQuestion, lasting
from wattline.report.plan import show_plan
from wattline.serving.calibration.deployment import load_deployments
from wattline.serving.configuration import Engine, Speculation, own_drafts
from wattline.serving.routing.static import Routing
from wattline.serving.sim.simulate import Slo
from wattline.workload.model import KvType, Model, Weights, load_model
from wattline.workload.traffic_files import load_traffic

_Words = str | Sequence[str]
_Numbers = str | float | Sequence[str | float]


@command(show_plan, page="wattline.report.plan_html:plan_html")
def plan_serving(
    model: shared.ModelArgument,
    *,
    gpu: Annotated[Names, Option(help="A passport, a GPU file, a name such as h100-sxm, or all. May be repeated.")],
    traffic: Annotated[Files, Option(metavar="FILE", help="A trace, or scrapes of an engine's /metrics.")] = (),
    rate: traffic_options.Rate = None,
    concurrency: traffic_options.Concurrency = None,
    requests: Annotated[int | None, Option(help="That those clients send in all. Default: 40 each at 95%.")] = None,
    input_tokens: traffic_options.InputTokens = None,
    output_tokens: traffic_options.OutputTokens = None,
    shared_prefix: traffic_options.SharedPrefix = 0,
    turns: traffic_options.Turns = None,
    think_time: traffic_options.ThinkTime = "20s",
    gaps: traffic_options.GapRule = "refuse",
    scrape_interval: traffic_options.ScrapeInterval = None,
    growth: traffic_options.Growth = 1.0,
    ttft: Annotated[str | None, Option(help="Longest time to the first token, such as 500ms.")] = None,
    tpot: Annotated[str | None, Option(help="Longest mean time between a request's later tokens.")] = None,
    itl: Annotated[str | None, Option(help="Longest gap between any two of a request's tokens.")] = None,
    deadline: Annotated[str | None, Option(help="Longest time to the last token.")] = None,
    attainment: Annotated[Share, Option(help="Share of requests that must meet these.")] = "95%",
    window: Annotated[str, Option(help="The SLO must also hold in the busiest window this long.")] = "5m",
    margin: Annotated[
        Share | None, Option(help="Size for steps this much slower than predicted. Default: the 90% interval's end.")
    ] = None,
    objective: Annotated[Objective | str, Option(help="cost, energy or throughput.")] = "cost",
    spares: Annotated[int, Option(help="Replicas that may be down.")] = 0,
    max_gpus: Annotated[int | None, Option(help="The most GPUs to use.")] = None,
    power_budget: Annotated[float | None, Option(metavar="W", help="For all GPUs' power caps together.")] = None,
    engine: Annotated[Engine | str, Option(help="vllm, sglang, trtllm or wattline.")] = "vllm",
    engine_version: Annotated[str | None, Option(help="The release to plan for. Default: the newest checked.")] = None,
    weights: Annotated[_Words, Option(help="Allowed of bf16,fp8,w8a8,w4a16,mxfp4,nvfp4. Default: as published.")] = (),
    kv: Annotated[_Words, Option(help="Allowed KV cache types, of bf16,fp8. Default: bf16.")] = (),
    tp: Annotated[_Numbers, Option(help="Tensor-parallel sizes to try. Default: 1,2,4,8, and 16 if needed.")] = (),
    pp: Annotated[_Numbers, Option(help="Pipeline stages to try. Default: where they can help.")] = (),
    dp: Annotated[_Numbers, Option(help="Ranks of data-parallel attention to try, for a mixture of experts.")] = (),
    power_limit: Annotated[_Numbers, Option(metavar="W", help="Power caps of a GPU to try.")] = (),
    max_sequences: Annotated[int | None, Option(help="Fix a replica's concurrency limit (max-num-seqs).")] = None,
    max_step_tokens: Annotated[int | None, Option(help="Fix the tokens a step (max-num-batched-tokens).")] = None,
    memory_fraction: Annotated[
        Share | None, Option(help="Fix the engine's share of GPU memory (gpu-memory-utilization).")
    ] = None,
    max_length: Annotated[int | None, Option(help="Refuse requests with more tokens than this.")] = None,
    routing: Annotated[Routing | str, Option(help="round-robin, least-work, prefix or predictive.")] = "round-robin",
    prefix_cache: Annotated[bool, Option(help="Reuse the KV cache of prompts' common prefixes.")] = True,
    kv_offload: schedule_options.KvOffload = 0.0,
    speculate: Annotated[int | None, Option(metavar="TOKENS", help="Draft this many tokens a step.")] = None,
    acceptance: Annotated[
        Share | None, Option(help="Chance that a draft token is accepted. Default: 60%, and more for the model's own.")
    ] = None,
    draft: Annotated[
        Name | Model | None, Option(metavar="MODEL", help="Default: the model's own layer, or else an EAGLE head.")
    ] = None,
    plugin: Annotated[bool, Option(help="Also try vLLM on Wattline's kernels, installed beside it.")] = False,
    mtp: Annotated[bool, Option(help="Try the model's own multi-token prediction.")] = True,
    split_pools: Annotated[
        bool | None,
        Option("--split-pools/--no-split-pools", help="Try disaggregated prefill and decode. Default: if it can win."),
    ] = None,
    transfer_gbit: Annotated[float, Option(help="Gbit/s from a GPU to one in another server.")] = 400.0,
    price: shared.Rent = (),
    capital: shared.Capital = (),
    years: shared.Years = 4.0,
    electricity: shared.Electricity = 0.12,
    pue: shared.Pue = 1.3,
    startup: schedule_options.Startup = "10m",
    schedule_step: schedule_options.ScheduleStep = "1h",
    headroom: schedule_options.Headroom = "5%",
    reserved_discount: schedule_options.ReservedDiscount = None,
    on_demand_price: schedule_options.OnDemandPrice = None,
    api_price: schedule_options.ApiPrices = (),
    current: Annotated[
        Name | Plan | None, Option(help="Today's fleet: a plan, or as in replicas=4,tp=2.", reads="plan.json")
    ] = None,
    switch_cost: Annotated[float | None, Option(metavar="USD", help="Of leaving it. Default: an hour of both.")] = None,
    horizon: Annotated[str, Option(help="In which a switch must repay that.")] = "30d",
    calibration: Annotated[
        File | None, Option(metavar="PATH", help="What `verify --recalibrate` wrote.", reads="[0-9]*.json")
    ] = None,
    deployment: Annotated[str | None, Option(metavar="NAME", help="Whose calibration to take from it.")] = None,
    out: Annotated[
        File | None,
        Option(metavar="DIR", help="Write plan.json, report.html and deploy/ here.", writes=plan_folder.KINDS),
    ] = None,
    charts: bool = True,
    progress: Progress | None = None,
    preview: Callable[[Plan], None] | None = None,
) -> Plan:
    """Find the cheapest fleet that serves a model within an SLO.

    The result's attributes are the keys of plan.json. `best` is None if nothing meets the SLO: `why_not` and
    `would_help` then say why. An option that the search chooses among takes one value or a list. `charts=False` saves
    the simulations that only the report's charts need. `progress(what, share_done)` is called between simulations, and
    may raise to cancel; `preview(plan)` gets the plan so far, from the first answer on.

        plan = wattline.plan_serving(
            "qwen3-32b", gpu=["h100", "h200"], price={"h100": 2.5, "h200": 3.2}, weights=["bf16", "fp8"],
            rate=10, input_tokens="1000+-600", output_tokens=250, ttft="1s", tpot="40ms",
        )
        plan.best.gpus, plan.best.setup.tp, plan.best.usd_per_million_accepted_tokens.value, plan.launch
    """

    def seconds(text: str | None, flag: str) -> float | None:
        return None if text is None else parse_duration_s(text, flag)

    def share(text: Share | None, flag: str, high: bool = False) -> float | None:
        return None if text is None else parse_share(str(text), flag, high)

    if draft and speculate is None:
        raise UserError("--draft needs --speculate, the number of tokens to draft a step")
    if deployment and calibration is None:
        raise UserError("--deployment needs --calibration, the folder that holds its calibration")
    limits = seconds(ttft, "--ttft"), seconds(tpot, "--tpot"), seconds(deadline, "--deadline")
    slo = Slo(*limits, parse_share(str(attainment), "--attainment", high=True), seconds(itl, "--itl"))
    with about("model"):
        served = load_model(model)
    with about("gpu"):
        gpus = shared.priced_gpus(gpu, price, capital, years, electricity, pue)
    with about("traffic" if traffic else None):
        load = load_traffic(
            paths(traffic),
            rate_per_s=rate,
            concurrency=concurrency,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            shared_prefix_tokens=shared_prefix,
            scrape_interval_s=seconds(scrape_interval, "--scrape-interval"),
            turns=turns,
            think_s=parse_duration_s(think_time, "--think-time"),
            growth=growth,
            gaps=gaps,
            requests=requests,
        )
    question = PlanQuestion(
        model=served,
        gpus=gpus,
        slo=slo,
        traffic=lasting(load, slo.attainment) if concurrency and not requests else load,
        objective=shared.choice(objective, Objective, "--objective"),
        engine=shared.choice(engine, Engine, "--engine"),
        engine_version=engine_version,
        weights=shared.choices(weights, Weights, "--weights"),
        kv=shared.choices(kv, KvType, "--kv"),
        tp=shared.numbers(tp, int, "--tp"),
        pp=shared.numbers(pp, int, "--pp"),
        dp=shared.numbers(dp, int, "--dp"),
        power_limits_w=shared.numbers(power_limit, float, "--power-limit"),
        max_sequences=max_sequences,
        max_step_tokens=max_step_tokens,
        memory_fraction=share(memory_fraction, "--memory-fraction", high=True),
        max_length=max_length,
        routing=shared.choice(routing, Routing, "--routing"),
        prefix_cache=prefix_cache,
        kv_offload_gib=kv_offload,
        speculation=_speculation(served, speculate, share(acceptance, "--acceptance", high=True), draft, mtp),
        plugin=plugin,
        mtp=mtp,
        disaggregated=bool(split_pools) if kv_offload else split_pools,
        transfer_gbit_s=transfer_gbit,
        window_s=parse_duration_s(window, "--window"),
        margin=share(margin, "--margin"),
        spares=spares,
        max_gpus=max_gpus,
        power_budget_w=power_budget,
        current=shared.parse_current(current) if current else None,
        switch_usd=switch_cost,
        horizon_s=parse_duration_s(horizon, "--horizon"),
        terms=schedule_options.schedule_terms(
            startup, schedule_step, headroom, reserved_discount, on_demand_price, api_price
        ),
        deployments=load_deployments(path(calibration), deployment),
    )
    plan = make_plan(question, curves=charts, progress=progress, preview=preview)
    if out is None:
        return plan
    from wattline.report.plan_html import plan_html

    return plan_folder.save_plan(path(out), plan, question, plan_html(plan))


def _speculation(
    model: Model, tokens: int | None, acceptance: float | None, draft: Name | Model | None, mtp: bool
) -> Speculation | None:
    if tokens is None:
        return None
    if mtp and model.mtp_layers and tokens > 0 and not draft:
        return own_drafts(tokens, acceptance)
    with about("draft"):
        return Speculation(tokens, 0.6 if acceptance is None else acceptance, load_model(draft) if draft else None)

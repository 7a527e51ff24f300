"""From a model, a card and a configuration to the replica that the simulator runs."""

import math
from array import array
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wattline.physics.card import Card
from wattline.serving.calibration.coefficients import coefficients
from wattline.serving.configuration import Configuration, check_config, drafting_config
from wattline.serving.cost.host import Launches
from wattline.serving.cost.step import EngineCosts, Floats, ForwardStep
from wattline.serving.cost.step_table import (
    SIZES,
    PrefillTraits,
    StepTable,
    Typical,
    at,
    gpu_tables,
    prefill_traits,
    shared_prefill,
    with_host,
)
from wattline.serving.engines import as_served, graph_tokens, policy_of
from wattline.serving.kv_layout import kv_pool, most_sequences
from wattline.serving.memory import divide_memory
from wattline.serving.sim.front_end import FrontEndCosts
from wattline.serving.sim.replica import LaunchCosts, Replica, StepCost
from wattline.serving.sim.scheduler import SchedulerConfig
from wattline.serving.support import with_version
from wattline.workload.model import Model
from wattline.workload.steps import kv_bytes, stage_share
from wattline.workload.traffic import Traffic


class GpuCosts(NamedTuple):
    """What takes longest to work out of a replica, and holds whatever its limits of concurrency and memory."""

    ms: StepTable
    joules: StepTable
    shared_prefill: float
    launches: Launches
    prefill: PrefillTraits


def typical_lengths(traffic: Traffic, max_length: int) -> Typical:
    """The mean prompt, and the mean context of a generated token, among the requests that are not too long."""
    fits = traffic.input_tokens + traffic.output_tokens <= max_length
    if not fits.any():
        return Typical(max_length / 2, max_length / 2)
    inputs, outputs = traffic.input_tokens[fits], traffic.output_tokens[fits]
    context = float(np.average(inputs + outputs / 2, weights=outputs))
    variance = np.average((inputs + outputs / 2 - context) ** 2 + outputs**2 / 12, weights=outputs)
    return Typical(float(inputs.mean()), context, math.sqrt(variance) / context)


def build_replica(
    model: Model,
    card: Card,
    config: Configuration,
    typical: Typical,
    costs: EngineCosts | None = None,
    known: dict[Configuration, GpuCosts] | None = None,
) -> Replica:
    """Its `max_length` is below the configuration's if the cache cannot hold that, and zero if the weights do not fit.

    `known` keeps the GPU's costs between calls that differ only in the configuration.
    """
    check_config(model, config)
    model, config = as_served(model, config.engine), with_version(model, card, config)
    cache_bytes = divide_memory(model, card, config).cache_bytes
    config = replace(config, max_sequences=most_sequences(model, config, cache_bytes, typical.context_tokens))
    step = ForwardStep(model, card, config, costs or coefficients().costs(card, config.engine))
    policy, host, speculation = policy_of(config.engine, config.engine_version), step.costs.host, config.speculation
    known = {} if known is None else known
    key = replace(config, max_sequences=1, max_length=1, memory_fraction=None, graph_tokens=None)
    gpu_ms, joules, shared, launches, prefill = known[key] = known.get(key) or _gpu_costs(step, typical)
    # A graph runs while it is being launched, so even a host that waits for each step hides that part.
    ms = with_host(gpu_ms, host.step_time_ms(SIZES, launches.full * policy.overlaps), typical, policy.overlaps)
    pool = kv_pool(model, config, cache_bytes, typical.context_tokens)
    if config.kv_offload_gib:  # a hybrid model's state is kept once a block
        block_bytes = float(kv_bytes(model, pool.hit_tokens, kv=config.kv, tp=config.tp, pp=config.pp))
        pool = pool.offloaded(config.kv_offload_gib, block_bytes / pool.hit_tokens, card.host_link.gb_s)
    dp, queries = config.dp, config.queries
    pooled = replace(pool, capacity_tokens=dp * pool.capacity_tokens, host_tokens=dp * pool.host_tokens)
    sequences = np.arange(dp * config.max_sequences + 1, dtype=np.float64)
    # A pipeline keeps one microbatch in each stage, and moves at the pace of its largest stage.
    microbatches = np.clip(sequences, 1, config.pp)
    together, context_share = (
        (sequences / microbatches, 1 / microbatches) if dp == 1 else _ranked(sequences, dp, typical)
    )
    rows = np.arange(config.max_step_tokens + config.max_sequences * queries + 2, dtype=np.float64)
    pace_s = config.pp * stage_share(model, config.pp) / 1e3
    servers = dp if policy.server_per_rank else 1
    return Replica(
        limits=SchedulerConfig(
            *(dp * config.max_sequences, dp * config.max_step_tokens * config.pp, pooled),
            mixed=policy.mixed or dp > 1,
            reserve=policy.reserve,
            tokens_per_step=speculation.tokens_per_step if speculation else 1.0,
            keeps=policy.keeps if config.prefix_cache else None,
        ),
        seconds=_listed(ms, pace_s, together, rows, 1.0, context_share, prefill),
        joules=_listed(joules, config.stage_gpus, sequences / microbatches / dp, rows, microbatches, 1 / dp, prefill),
        max_length=max(min(config.max_length, math.floor(pool.longest_sequence)), 0),
        gpus=config.gpus,
        idle_w=card.energy.ready_w,
        request_s=host.request_ms / 1e3,
        rows_per_sequence=queries / config.pp / dp,
        microbatch_tokens=config.max_step_tokens,
        prefix_cache=config.prefix_cache,
        plans_ahead=policy.overlaps,
        transfer_bytes_per_token=float(kv_bytes(model, typical.prompt_tokens, kv=config.kv, tp=config.tp, pp=config.pp))
        / typical.prompt_tokens,
        launch=LaunchCosts(
            prepare_s=host.step_ms / 1e3 * policy.overlaps,  # otherwise it is part of every step
            piecewise_s=float(host.step_time_ms(0, launches.piecewise)) / 1e3,
            eager_s=float(host.step_time_ms(0, launches.eager)) / 1e3,
            graph_tokens=graph_tokens(model, card, config),
            sequence_s=host.sequence_us / 1e6,
        ),
        front_end=FrontEndCosts(
            host.intake_ms / 1e3 / servers,
            host.tokenize_us / 1e6,
            policy.tokenizers * servers,
            host.stream_us / 1e6 / servers,
            policy.merged_sequences * servers,
        ),
        ranks=dp,
        shared_prefill=shared,
        prefill_wait_steps=config.prefill_wait_steps,
        held_w=config.gpus * prefill.held_w,
        boost=prefill.boost,
    )


def for_decode_pool(replica: Replica) -> Replica:
    """The same replica when requests come with their prompts computed, and simply join the next decode step."""
    plain = {"prompt_step": 0.0, "empty_row": 0.0, "mixed_context": 1.0}
    replica = replace(replica, seconds=replace(replica.seconds, **plain), joules=replace(replica.joules, **plain))
    limits = replace(replica.limits, mixed=True, keeps=None)
    return replace(replica, limits=limits, launch=LaunchCosts(), prefix_cache=False, prefill_wait_steps=0)


def some_ranks(replica: Replica, ranks: int) -> Replica:
    """So many of a decode replica's data-parallel ranks, which step as they would if the others were as busy."""
    limits, seconds, joules, times = replica.limits, replica.seconds, replica.joules, replica.ranks / ranks
    like = [round(sequences * times) for sequences in range(round(limits.max_sequences / times) + 1)]
    return replace(
        replica,
        limits=replace(
            limits,
            max_sequences=len(like) - 1,
            max_step_tokens=round(limits.max_step_tokens / times),
            pool=replace(limits.pool, capacity_tokens=limits.pool.capacity_tokens / times),
        ),
        seconds=replace(
            seconds, decode=[seconds.decode[n] for n in like], context=[seconds.context[n] * times for n in like]
        ),
        joules=replace(
            joules,
            decode=[joules.decode[n] / times for n in like],
            context=[joules.context[n] for n in like],
            tokens=[each / times for each in joules.tokens],
        ),
        gpus=round(replica.gpus / times),
        rows_per_sequence=replica.rows_per_sequence * times,
        front_end=replace(replica.front_end.scaled(times), merged_sequences=replica.front_end.merged_sequences / times),
        ranks=ranks,
        held_w=replica.held_w / times,
    )


def _gpu_costs(step: ForwardStep, typical: Typical) -> GpuCosts:
    config = step.config
    ms, joules = gpu_tables(step, typical, config.queries)
    shared = shared_prefill(step, ms)
    if speculation := config.speculation:
        drafter = speculation.drafter(step.model)
        drafting = replace(step, model=drafter, config=drafting_config(drafter, config))
        draft_ms, draft_joules = gpu_tables(drafting, typical)
        ms, joules = ms.plus_draft(draft_ms, speculation.tokens), joules.plus_draft(draft_joules, speculation.tokens)
    return GpuCosts(ms, joules, shared, step.launches(), prefill_traits(step))


def _ranked(sequences: Floats, dp: int, typical: Typical) -> tuple[Floats, Floats]:
    """The sequences of the rank that a decode step waits for, and its share of all their context.

    A balancer evens out the ranks' numbers of requests, and leaves their lengths to chance.
    """
    sequences = np.maximum(sequences, 1.0)
    most, busy = np.ceil(sequences / dp), np.minimum(sequences, dp)
    longer = 1 + typical.context_spread * np.sqrt(np.log(busy) * (1 - 1 / busy) / most)
    return most, np.minimum(longer * most / sequences, 1.0)


def _listed(
    table: StepTable,
    unit: float,
    sequences: Floats,
    rows: Floats,
    steps: Floats | float,
    context: Floats | float,
    prefill: PrefillTraits,
) -> StepCost:
    sequences = np.maximum(sequences, 1.0)
    return StepCost(
        decode=array("d", (unit * steps * at(table.decode, sequences)).tobytes()),
        context=array("d", (unit * context * at(table.context, sequences)).tobytes()),
        tokens=array("d", (unit * at(table.tokens, np.maximum(rows, 1.0))).tobytes()),
        prompt_token=unit * table.prompt_token,
        prompt_pair=unit * table.prompt_pair,
        prompt_step=unit * table.prompt_step,
        empty_row=unit * table.empty_row,
        mixed_context=prefill.mixed_context,
    )

"""The simulator against a plain reference, and against queueing theory."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from stepwise import Job, random_host, serve_stepwise

from wattline.serving.sim.front_end import FrontEndCosts
from wattline.serving.sim.kv import KvPool, PrefixCache
from wattline.serving.sim.replica import LaunchCosts, Replica, ReplicaStats, StepCost, Times
from wattline.serving.sim.scheduler import Request, SchedulerConfig
from wattline.serving.sim.simulate import Fleet, Pool, Slo, simulate
from wattline.serving.sim.stepper import Stepper, serve
from wattline.workload.traffic import Prefixes, Traffic


def flat_replica(step_s, max_sequences, prompt_token_s=0.0):
    """Every step takes the same time, however many sequences it holds."""
    cost = StepCost([step_s] * (max_sequences + 1), [0.0] * (max_sequences + 1), [0.0] * 20_000, prompt_token_s, 0.0)
    return Replica(SchedulerConfig(max_sequences, 10_000, KvPool(1e12)), cost, cost, max_length=10**9)


def traffic(arrival_s, inputs, outputs, **more):
    arrival_s = np.asarray(arrival_s, dtype=float)
    return Traffic(arrival_s, *(np.broadcast_to(each, arrival_s.shape) for each in (inputs, outputs)), **more)


def poisson(rate, count, random):
    return np.concatenate([[0], np.cumsum(random.exponential(1 / rate, count - 1))])


def random_cost(random, sequences):
    counts, rows = np.arange(sequences + 1), np.arange(200)
    return StepCost(
        (random.uniform(1, 2) + 0.1 * np.sqrt(counts)).tolist(),
        (random.uniform(0, 0.01) / np.maximum(counts, 1) ** 0.2).tolist(),
        (0.02 * rows**1.1).tolist(),
        *random.uniform(0, [0.01, 0.001, 0.5]).tolist(),
        mixed_context=random.uniform(1, 2),
    )


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_jumping_over_steps_agrees_with_taking_each(seed):
    random = np.random.default_rng(seed)
    sequences, (mixed, reserve, ahead, closed, reuse) = int(random.integers(1, 9)), (random.random(5) < 0.5).tolist()
    pool = KvPool(int(random.integers(85, 300)), int(random.integers(0, 5)))
    limits = SchedulerConfig(
        sequences, int(random.integers(8, 60)), pool, mixed, reserve, random.choice([1, 1, 1.75, 3]).item()
    )
    limits = replace(limits, keeps=[None, "prompt", "all"][seed % 3])
    replica = Replica(limits, random_cost(random, sequences), random_cost(random, sequences), 80)
    replica = replace(replica, request_s=0.3, plans_ahead=ahead, **random_host(random))
    replica = replace(replica, held_w=random.uniform(0, 3), boost=random.uniform(0, 0.5))
    count, clients = int(random.integers(1, 30)), int(random.integers(1, 12)) if closed else None
    arrival_s = np.zeros(count) if closed else poisson(random.choice([0.01, 0.1, 1]), count, random)
    jobs = [Job(at, *random.integers(1, 41, 2).tolist()) for at in arrival_s.tolist()]
    for job in jobs if reuse else ():
        topic = int(random.integers(3))
        job.blocks = tuple((topic, block) for block in range(math.ceil(job.prompt / 8)))

    times, tally = Times(*([math.inf] * count for _ in range(3))), ReplicaStats()
    arrivals = [(job.arrival_s, Request(i, job.prompt, job.output, job.blocks)) for i, job in enumerate(jobs)]
    serve(Stepper(replica, times, tally, prefixes=PrefixCache(7, 8)), arrivals, clients)
    joules, preemptions = serve_stepwise(replica, jobs, clients, cache_blocks=7, block_tokens=8)

    assert times.sent_s == pytest.approx([job.arrival_s for job in jobs])
    assert times.first_s == pytest.approx([job.first_s for job in jobs])
    assert times.done_s == pytest.approx([job.done_s for job in jobs])
    assert (tally.joules, tally.preemptions) == (pytest.approx(joules), preemptions)
    assert all(
        sent < first <= done for sent, first, done in zip(times.sent_s, times.first_s, times.done_s, strict=True)
    )


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_the_longest_gap_is_that_between_two_of_the_requests_tokens(seed):
    random = np.random.default_rng(seed)
    sequences, (mixed, ahead) = int(random.integers(1, 9)), (random.random(2) < 0.5).tolist()
    limits = SchedulerConfig(sequences, int(random.integers(8, 60)), KvPool(int(random.integers(99, 200))), mixed)
    cost = replace(random_cost(random, sequences), context=[0.0] * (sequences + 1))  # a run's steps are averaged
    launch = random_host(random).get("launch", LaunchCosts())
    replica = Replica(limits, cost, cost, 80, request_s=0.3, plans_ahead=ahead, launch=launch)
    jobs = [Job(at, *random.integers(1, 41, 2).tolist()) for at in poisson(0.2, 20, random).tolist()]

    times = Times(*([math.inf] * 20 for _ in range(3)), [0.0] * 20)
    arrivals = [(job.arrival_s, Request(i, job.prompt, job.output)) for i, job in enumerate(jobs)]
    serve(Stepper(replica, times, ReplicaStats()), arrivals)
    serve_stepwise(replica, jobs)

    assert times.longest_gap_s == pytest.approx([np.diff([job.first_s, *job.later_s]).max(initial=0) for job in jobs])


def test_the_wait_for_a_decode_pool_is_a_gap():
    prefill = replace(flat_replica(0.01, 4), transfer_bytes_per_token=1e9 / 8 / 100)
    fleet = Fleet(Pool(flat_replica(0.01, 4)), Pool(prefill), transfer_gbit_s=1.0, slo=Slo(itl_s=0.5))
    served = simulate(fleet, traffic([0], 100, 50))
    assert served.itl_s == pytest.approx([1.01])
    assert not fleet.slo.accepted(served).any()


@pytest.mark.parametrize("varied", [False, True], ids=["M/D/1", "M/G/1"])
def test_one_at_a_time_waits_as_pollaczek_and_khinchine_say(varied):
    random, count, step_s = np.random.default_rng(1), 40_000, 0.01
    outputs = random.integers(1, 200, count) if varied else np.full(count, 100)
    service_s, rate = outputs * step_s, 0.6
    served = simulate(Fleet(Pool(flat_replica(step_s, 1))), traffic(poisson(rate, count, random), 1, outputs))
    wait_s = rate * np.mean(service_s**2) / (2 * (1 - rate * service_s.mean()))
    assert served.ttft_s.mean() - step_s == pytest.approx(wait_s, rel=0.05)
    assert served.tally.busy_s / served.duration_s == pytest.approx(rate * service_s.mean(), rel=0.02)


def test_a_concurrency_limit_queues_as_erlang_says():
    random, count, step_s, servers, offered = np.random.default_rng(2), 60_000, 1e-4, 4, 2.8
    outputs = random.geometric(step_s, count)  # a mean of one second, and as good as exponential
    served = simulate(Fleet(Pool(flat_replica(step_s, servers))), traffic(poisson(offered, count, random), 1, outputs))
    queued = offered**servers / math.factorial(servers) / (1 - offered / servers)
    erlang_c = queued / (queued + sum(offered**k / math.factorial(k) for k in range(servers)))
    assert np.mean(served.ttft_s > 2.01 * step_s) == pytest.approx(erlang_c, rel=0.04)
    assert served.ttft_s.mean() == pytest.approx(erlang_c / (servers - offered), rel=0.08)


def test_a_closed_loop_keeps_littles_law():
    outputs = np.random.default_rng(3).integers(1, 100, 6000)
    served = simulate(Fleet(Pool(flat_replica(0.01, 4), 3)), traffic(np.zeros(6000), 1, outputs, concurrency=30))
    assert 6000 / served.duration_s * served.total_s.mean() == pytest.approx(30, rel=0.03)
    assert 6000 / served.duration_s == pytest.approx(12 / (0.01 * outputs.mean()), rel=0.03)


def test_an_over_long_request_is_a_miss_and_delays_nobody():
    replica = replace(flat_replica(0.01, 1), max_length=100)
    served = simulate(Fleet(Pool(replica)), traffic([0, 0, 0], [10, 95, 10], [10, 10, 1]))
    assert served.total_s.tolist() == pytest.approx([0.1, math.inf, 0.11])
    assert served.tpot_s.tolist() == pytest.approx([0.01, math.inf, 0.0])
    assert Slo(tpot_s=1.0).accepted(served).tolist() == [True, False, True]


@pytest.mark.parametrize("more", [{}, {"concurrency": 4}])
@pytest.mark.parametrize(("threads", "order"), [(1, [0, 1, 2, 3]), (2, [1, 0, 3, 2]), (4, [3, 1, 2, 0])])
def test_a_short_prompt_overtakes_those_that_came_with_it_where_a_tokenizer_is_free(threads, order, more):
    replica = replace(flat_replica(1.0, 1), front_end=FrontEndCosts(token_s=1e-6, tokenizers=threads))
    requests = traffic([0] * 4, [900, 500, 700, 20], 1, **more)
    assert np.argsort(simulate(Fleet(Pool(replica)), requests).ttft_s).tolist() == order


@pytest.mark.parametrize(("prompt", "ttft_s"), [(512, 0.02), (513, 0.05), (9000, 0.002 + 0.01 + 0.09)])
def test_a_prefill_step_waits_for_its_launches_or_for_the_gpu(prompt, ttft_s):
    replica = replace(flat_replica(0.01, 1, prompt_token_s=1e-5), launch=LaunchCosts(0.002, 0.02, 0.05, 512))
    assert simulate(Fleet(Pool(replica)), traffic([0], prompt, 1)).ttft_s[0] == pytest.approx(ttft_s)


@pytest.mark.parametrize(("merged", "tpot_s"), [(64, 0.01), (63, 0.064)])
def test_an_api_server_that_cannot_keep_up_sets_the_pace_of_tokens(merged, tpot_s):
    replica = replace(flat_replica(0.01, 64), front_end=FrontEndCosts(stream_s=1e-3, merged_sequences=merged))
    served = simulate(Fleet(Pool(replica)), traffic([0] * 64, 1, 5000))
    assert served.tpot_s == pytest.approx(np.full(64, tpot_s), rel=0.01)


def test_clients_that_do_not_divide_among_the_replicas_each_send_as_many_requests():
    served = simulate(Fleet(Pool(flat_replica(0.01, 4), 2)), traffic(np.zeros(30), 1, 100, concurrency=3))
    assert served.duration_s == pytest.approx(10 * 1.0)


def test_energy_counts_idle_replicas_and_idle_time():
    replica = replace(flat_replica(0.01, 1), gpus=2, idle_w=100.0)
    served = simulate(Fleet(Pool(replica, 3)), traffic([0, 9], 1, 100))
    assert served.joules == pytest.approx(200 * 0.01 + 6 * 100.0 * 10)


def test_separate_pools_add_the_transfer_and_keep_prompts_out_of_decoding():
    replica = replace(flat_replica(0.01, 8, prompt_token_s=1e-3), transfer_bytes_per_token=1e6)
    requests = traffic([0, 1.5], 1000, 101)
    together = simulate(Fleet(Pool(replica)), requests)
    apart = simulate(Fleet(Pool(replica), prefill=Pool(replica), transfer_gbit_s=80), requests)
    assert apart.ttft_s[0] == pytest.approx(together.ttft_s[0])
    assert together.tpot_s[0] == pytest.approx(0.02)  # the second prompt held it up for a second
    assert apart.tpot_s[0] == pytest.approx((0.1 + 100 * 0.01 + 1e-3) / 100)


@pytest.mark.parametrize("slowdown", [1.0, 2.0])
def test_a_disaggregated_request_pays_its_way_in_and_out_once(slowdown):
    near = flat_replica(0.01, 8, prompt_token_s=1e-3)
    direct, delayed = (
        simulate(Fleet(pool, prefill=pool), traffic([0, 5], 1000, 11), slowdown=slowdown)
        for pool in (Pool(near), Pool(replace(near, request_s=0.2)))
    )
    assert delayed.total_s - direct.total_s == pytest.approx(0.2 * slowdown)
    assert delayed.tpot_s == pytest.approx(direct.tpot_s)


def test_routing_by_prefix_reuses_what_taking_turns_cannot():
    talks = np.repeat(np.arange(30), 2)  # two turns each, which round-robin parts
    ids = (4 * talks[:, None] + np.arange(4)).ravel()
    requests = traffic(np.arange(60), 400, 5, prefixes=Prefixes(100, ids, 4 * np.arange(61)))
    pool = Pool(flat_replica(0.01, 8), 2)
    assert simulate(Fleet(pool), requests).tally.reused_tokens == 0
    assert simulate(Fleet(pool, routing="prefix"), requests).tally.reused_tokens == 30 * 399

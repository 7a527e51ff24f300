"""A serving engine written as plainly as possible: one step at a time, recounting everything at each."""

from dataclasses import dataclass
from itertools import groupby

from wattline.serving.sim.front_end import LOOP_TURNS, SHARED_INTAKE, FrontEndCosts
from wattline.serving.sim.replica import LaunchCosts
from wattline.serving.sim.stepper import GOVERNOR_S


@dataclass(eq=False)
class Job:
    arrival_s: float
    prompt: int
    output: int
    blocks: tuple = ()
    generated: float = 0
    computed: float = 0
    decoding: bool = False
    left_behind: float | None = None  # tokens that it had in the cache when it was preempted
    untouched: float = 0  # of the room that it had then
    ready_s: float = 0.0  # when it reaches the scheduler
    first_s: float | None = None
    done_s: float | None = None
    later_s: tuple = ()  # when it got tokens, after the first


def serve_stepwise(replica, jobs, clients=None, cache_blocks=0, block_tokens=0):
    """Fill in each job's times. Returns the joules above idle, and the number of preemptions."""
    limits, pool = replica.limits, replica.limits.pool
    launch, front, unsent = replica.launch, replica.front_end, jobs[clients:] if clients else []
    coming, waiting, running, cache, just_begun = [], [], [], [], []
    now = planned_s = loop_s = streamed_s = heard_s = joules = spare_j = 0.0
    threads_s, preemptions, prefilled = [0.0] * front.tokenizers, 0, False

    def send(together):
        nonlocal loop_s
        start_s, count = max(together[0].arrival_s, loop_s), len(together)
        for place, job in enumerate(together, 1):
            loop_s = start_s + front.intake_s * (SHARED_INTAKE * count + (1 - SHARED_INTAKE) * place)
            threads_s.sort()
            job.ready_s = threads_s[0] = max(loop_s, threads_s[0]) + front.token_s * job.prompt
        coming[:] = sorted([*coming, *together], key=lambda job: job.ready_s)

    for _, together in groupby(jobs[:clients], lambda job: job.arrival_s):
        send(list(together))

    def held(job):
        tokens = job.output if limits.reserve else job.generated + (not job.decoding)
        return pool.sequence_tokens + job.prompt + tokens

    def whole_blocks(jobs):
        return [block for job in jobs for at, block in enumerate(job.blocks, 1) if at * block_tokens <= job.prompt]

    def used(jobs):
        blocks = whole_blocks(jobs)
        return sum(map(held, jobs)) - block_tokens * (len(blocks) - len(set(blocks)))

    while coming or waiting or running:
        if not waiting and not running and coming[0].ready_s > planned_s:
            spare_j += replica.held_w * max(coming[0].ready_s - now, 0.0)
            now = planned_s = max(now, coming[0].ready_s)
        while coming and coming[0].ready_s <= planned_s:
            waiting.append(coming.pop(0))
        while (short := used(running) - pool.capacity_tokens) > 0:
            job = running.pop()
            if limits.keeps:
                cached = job.prompt + job.generated - 1 if job.decoding else job.computed
                job.left_behind = {"all": cached, "prompt": min(cached, job.prompt - 1)}[limits.keeps]
                job.untouched = job.prompt + job.generated - short
            job.decoding, job.computed = False, 0
            waiting.insert(0, job)
            preemptions += 1

        decoders = [job for job in running if job.decoding]
        budget, chunks = limits.max_step_tokens - len(decoders) * limits.mixed, []
        started = [job for job in running if not job.decoding]
        while budget > 0:
            if started:
                job = started.pop()
            elif waiting and len(running) < limits.max_sequences:
                if used([*running, waiting[0]]) > pool.capacity_tokens:
                    break
                shared = len({*whole_blocks(running)} & {*whole_blocks(waiting[:1])})
                running.append(job := waiting.pop(0))
                hits = next((i for i, block in enumerate(job.blocks) if block not in cache), len(job.blocks))
                job.computed = min(max(hits, shared) * block_tokens, job.prompt - 1)
                if job.left_behind is not None:
                    job.computed = max(min(job.left_behind, job.untouched), min(shared * block_tokens, job.prompt - 1))
                cache = [*job.blocks, *(block for block in cache if block not in job.blocks)][:cache_blocks]
            else:
                break
            chunks.append((job, min(job.prompt + job.generated - job.computed, budget)))
            budget -= chunks[-1][1]
        if chunks and not limits.mixed:
            decoders = []

        step_s = _cost(replica.seconds, decoders, chunks)
        step_j = _cost(replica.joules, decoders, chunks)
        prepared_s = (
            planned_s + launch.prepare_s + launch.sequence_s * replica.plans_ahead * sum(j.decoding for j in running)
        )
        if prefilled and not chunks:
            now = max(now, prepared_s)
        start_s = launched_s = began_s = now
        streams, prefilled = len(decoders), bool(chunks)
        if chunks:
            graphed = len(decoders) + sum(tokens for _, tokens in chunks) <= launch.graph_tokens
            host_s = launch.piecewise_s if graphed else launch.eager_s
            start_s = max(now, prepared_s)
            launched_s = max(now, planned_s + host_s + launch.sequence_s * (len(decoders) + len(chunks) - 1))
        for job in just_begun if replica.plans_ahead else ():
            if job.decoding:
                job.first_s += launched_s - now
                heard_s = max(heard_s, job.first_s)
        now = max(start_s + step_s, launched_s)
        spare_j = min(spare_j, GOVERNOR_S * replica.held_w) if chunks else spare_j
        spare_j += replica.held_w * (now - began_s) - step_j
        if chunks:
            more_j = min(max(spare_j, 0.0), replica.boost * step_j)
            step_j, spare_j = step_j + more_j, max(spare_j - more_j, 0.0)
        joules += step_j
        planned_s, just_begun = launched_s if replica.plans_ahead else now, []
        sending_s = front.stream_s * streams
        if streams > front.merged_sequences and sending_s:
            streamed_s = max(streamed_s, now) + sending_s
        heard_s = max(heard_s, max(now, streamed_s - sending_s) + LOOP_TURNS * sending_s + replica.request_s)
        for job in decoders:
            job.generated += limits.tokens_per_step
            job.later_s += (heard_s,)
            for other in waiting:
                other.untouched -= limits.tokens_per_step
        for job, tokens in chunks:
            job.computed += tokens
            if job.computed == job.prompt + job.generated:
                if not job.generated:
                    job.first_s = heard_s
                    just_begun.append(job)
                else:
                    job.later_s += (heard_s,)
                job.generated, job.decoding = job.generated + 1, True
        ended = [job for job in running if job.generated >= job.output]
        for job in ended:
            running.remove(job)
            job.done_s, job.decoding = heard_s, False
        following, unsent = unsent[: len(ended)], unsent[len(ended) :]
        for job in following:
            job.arrival_s = heard_s
        if following:
            send(following)
    return joules, preemptions


def _cost(table, decoders, chunks):
    count = len(decoders)
    context = sum(job.prompt + job.generated for job in decoders) * (table.mixed_context if chunks else 1)
    cost = table.decode[count] + table.context[count] * context
    if not chunks:
        return cost
    cost += table.prompt_step + table.tokens[int(count + sum(tokens for _, tokens in chunks))] - table.tokens[count]
    return cost + sum(n * (table.prompt_token + table.prompt_pair * (job.computed + n / 2)) for job, n in chunks)


def random_host(random):
    """A replica's launch costs and front end, which each hold up steps of about a second as often as not."""
    launch = LaunchCosts(*random.uniform(0, [1, 4, 8, 40, 0.2]).tolist())
    intake_s, token_s, stream_s = random.uniform(0, [2, 0.1, 1]).tolist()
    front_end = FrontEndCosts(intake_s, token_s, int(random.integers(1, 4)), stream_s, int(random.integers(0, 6)))
    return {name: costs for name, costs in (("launch", launch), ("front_end", front_end)) if random.random() < 0.75}

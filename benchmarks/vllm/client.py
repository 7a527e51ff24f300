"""Loads for an OpenAI-compatible completions endpoint, with fresh random prompts and fixed output lengths."""

import asyncio
import itertools
import json
import random
import re
from contextlib import suppress
from math import log
from time import monotonic as now

import aiohttp

WORDS = ["the", "water", "power", "of", "small", "river", "and", "city", "light", "works", "in", "every", "house"]
SERIAL = itertools.count()


def length(rng, mean, sd):
    """Lognormal with this mean and standard deviation, cut off at four times the mean."""
    if not sd:
        return mean
    ratio = 1 + (sd / mean) ** 2
    return min(4 * mean, max(2, round(mean / ratio**0.5 * rng.lognormvariate(0, log(ratio) ** 0.5))))


def lengths(load, count):
    """Of each request's prompt and output. They follow the load's seed, as `arrivals_s` do."""
    rng, sides = random.Random(load.get("seed", 0)), ("input", "output")
    return [[length(rng, load[f"{side}_tokens"], load.get(f"{side}_sd")) for side in sides] for _ in range(count)]


def arrivals_s(load):
    """Poisson arrivals, given their number: uniform times. The offered rate is then exactly the load's."""
    rng = random.Random(load.get("seed", 0) + 1000)
    gaps = list(itertools.accumulate(rng.expovariate(1) for _ in range(round(load["rate"] * load["seconds"]) + 1)))
    return [load["seconds"] * gap / gaps[-1] for gap in gaps[:-1]]


def make_requests(load, count):
    """Prompts never repeat, so that the prefix cache holds nothing of use."""
    return [make_request(load, *each) for each in lengths(load, count)]


def make_request(load, inputs, outputs):
    name = f"r{next(SERIAL)}"
    words = WORDS if load.get("text") else range(1000, 49000)
    prompt = random.choices(words, k=min(inputs, load["max_model_len"] - outputs))
    body = {
        "request_id": name,
        "prompt": " ".join(prompt) if load.get("text") else prompt,
        "max_tokens": outputs,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return {"id": name, "body": json.dumps(body | load["sampling"]).encode()}


async def send(session, request):
    """Adds the request's times and its token counts, as the server reports them."""
    body, ending, events = request.pop("body"), b"", 0
    request["sent_s"] = now()
    async with session.post("/v1/completions", data=body, headers={"Content-Type": "application/json"}) as reply:
        if reply.status != 200:
            raise RuntimeError(await reply.text())
        async for data in reply.content.iter_any():
            if tokens := data.count(b'"text"'):
                request["last_s"] = now()
                request.setdefault("first_s", request["last_s"])
                events += tokens
            ending = ending[-500:] + data
    for column, key in ("input_tokens", b"prompt_tokens"), ("output_tokens", b"completion_tokens"):
        counts = re.findall(rb'"%s": ?(\d+)' % key, ending)
        if not counts:
            raise RuntimeError(f"no usage in the reply: {ending!r}")
        request[column] = int(counts[-1])
    request["events"] = events


def closed_loop(load):
    """All clients start together, and each sends its next request when its last one ends."""
    requests = make_requests(load, load["requests"])
    queue = iter(requests)

    async def client(session):
        for request in queue:
            await send(session, request)

    return requests, lambda session: asyncio.gather(*(client(session) for _ in range(load["clients"])))


def open_loop(load):
    requests = make_requests(load, len(delays := arrivals_s(load)))
    return requests, lambda session: send_after(session, delays, requests)


def steady_loop(load):
    """An open loop that is cut off with its last arrival. Only the requests that end after `lead_s` are kept.

    So none of them had the engine to itself as it emptied, and few as it filled.
    """
    requests, arrive = open_loop(load)

    async def run(session):
        began = now()
        with suppress(TimeoutError):
            await asyncio.wait_for(arrive(session), load["seconds"])
        requests[:] = [each for each in requests if "events" in each and each["last_s"] > began + load["lead_s"]]

    return requests, run


def single_requests(load):
    """One request at a time, each to an engine that has gone idle."""
    requests = [make_request(load, inputs, 2) for _ in range(load["repeats"]) for inputs in load["lengths"]]

    async def run(session):
        for request in requests:
            await asyncio.sleep(0.015)
            await send(session, request)

    return requests, run


def prefill_among_decodes(load):
    """One long prompt that arrives while the clients decode."""
    requests = [*make_requests(load, load["clients"]), make_request(load, load["late_tokens"], 2)]

    async def late(session):
        while not all("first_s" in request for request in requests[:-1]):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        await send(session, requests[-1])

    return requests, lambda session: asyncio.gather(late(session), *(send(session, r) for r in requests[:-1]))


async def send_after(session, delays, requests):
    began = now()
    async with asyncio.TaskGroup() as sending:
        for delay, request in zip(delays, requests, strict=True):
            await asyncio.sleep(began + delay - now())
            sending.create_task(send(session, request))


KINDS = {
    "closed": closed_loop,
    "open": open_loop,
    "steady": steady_loop,
    "single": single_requests,
    "mixed": prefill_among_decodes,
}


async def drive(url, run, timeout_s):
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.wait_for(run(session), timeout_s)


def latencies_ms(request):
    """TTFT and TPOT."""
    decode_s = request["last_s"] - request["first_s"]
    return 1e3 * (request["first_s"] - request["sent_s"]), 1e3 * decode_s / max(1, request["output_tokens"] - 1)

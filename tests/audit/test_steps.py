"""Steady steps, impossible times, and the profiles of inference engines."""

import pytest
from made_traces import FAST, H100, NCCL, NORM, POINTWISE, Job, only

from wattline.audit.run import audit

COMPILE = "_compile.compile_inner (dynamo_timed)"
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
MI355X = {"name": "AMD Instinct MI355X", "computeMajor": 9, "computeMinor": 5, "warpSize": 64}


@pytest.fixture
def read(tmp_path):
    return lambda job, **options: audit(job.save(tmp_path / "t.json"), **options)


def stalled(stalls_ms, name="aten::save"):
    stalls = iter(stalls_ms)
    job = Job()
    return job.run(
        lambda job: (job.stall(name, 1e3 * next(stalls)), job.launch(FAST, 20e3), job.sync()), len(stalls_ms)
    )


@pytest.mark.parametrize(
    ("stalls_ms", "name", "left_out"),
    [
        ([0, 0, 0], "aten::save", {}),
        ([900, 0], "aten::save", {0: "warm-up"}),
        ([900, 300, 0], "aten::save", {0: "warm-up", 1: "warm-up"}),
        ([900, 0, 0, 200, 0, 0], "aten::save", {0: "warm-up", 3: "outlier"}),
        ([0, 0, 0, 200], "aten::save", {3: "outlier"}),
        ([0, 200, 0, 0, 200, 0], "aten::save", {}),
        ([200, 0, 0, 200, 0, 0], "aten::save", {}),
        ([9, 9, 9, 0], "aten::save", {}),
        ([0, 0, 200, 0, 0], LOADER, {}),
        ([900, 4, 0, 0], COMPILE, {0: "warm-up", 1: "warm-up"}),
        ([0, 0, 900, 0], COMPILE, {2: "outlier"}),
        ([900, 0, 300, 0, 300], COMPILE, {}),
        ([900, 300, 100], COMPILE, {}),
    ],
)
def test_what_happens_once_is_left_out_and_what_recurs_stays(read, stalls_ms, name, left_out):
    result = read(stalled(stalls_ms, name))
    steady_ms = [20 + stall_ms for step, stall_ms in enumerate(stalls_ms) if step not in left_out]
    assert {int(one.name.partition("#")[2]): one.reason for one in result.step.left_out} == left_out
    assert result.step.time_us == pytest.approx(1e3 * sum(steady_ms) / len(steady_ms), abs=50)
    assert all(f"ProfilerStep#{step}" in " ".join(result.warnings) for step in left_out)
    assert bool(result.findings) == (max(steady_ms) > 20)


@pytest.mark.parametrize(
    ("stalls_ms", "count", "step_ms"),
    [([900, 0, 0, 0], 3, 20), ([9, 9, 0, 0], 3, 23), ([0, 900, 0, 0], 2, 20), ([9], 1, 29)],
)
def test_a_live_capture_gives_the_steps_that_were_asked_for_without_its_cold_one(read, stalls_ms, count, step_ms):
    job = stalled(stalls_ms)
    job.stall(f"ProfilerStep#{len(stalls_ms)}", 50, "user_annotation")  # opened as the profiler stops
    job.header["wattline"] = {"cold_steps": 1}
    step = read(job).step
    assert (step.count, round(step.time_us / 1e3), len(step.left_out)) == (count, step_ms, int(count == 2))


def test_a_warm_ups_kernels_are_no_part_of_the_steady_step(read):
    job, trials = Job(), iter([30, 0, 0])
    job.run(lambda job: [job.mm(4096, 4096, 4096, FAST, 200) for _ in range(2 + next(trials))], 3)
    result = read(job)
    assert (result.step.count, result.flops.matmul, result.kernel_us) == pytest.approx((2, 4 * 4096**3, 36 * 200))
    assert (result.step.time_us, result.kernels[0].step_us) == pytest.approx((402, 400))


def test_the_micro_batch_with_the_optimizer_is_no_outlier(read):
    def step(job):
        job.launch(FAST, 1000)
        if next(updates):
            with job.span("Optimizer.step#Lion.step", "user_annotation"):
                job.launch(NORM, 3000)

    for pattern in ([0, 0, 1, 0], [1, 0, 0, 0]):
        updates = iter(pattern)
        assert read(Job().run(step, 4)).step.count == 4


def test_an_unmarked_loop_is_cut_where_it_repeats_but_a_models_layers_are_not(read):
    def layers(job, count):
        for kernel in [NORM, FAST, "flash_fwd_kernel", FAST, POINTWISE, NORM, FAST, "gelu_kernel"] * count:
            job.launch(kernel, 100)

    once, loop = Job(), Job()
    for job, passes in ((once, 1), (loop, 4)):
        for number in range(passes):
            job.launch("embedding_kernel", 100)
            job.now += 1e6 * (number == 0)
            layers(job, 6)
            job.sync()
    assert (read(once).step.count, read(once).step.marked) == (1, False)
    step = read(loop).step
    assert (step.count, step.left_out[0].reason, step.time_us) == (3, "warm-up", pytest.approx(49 * 101, rel=0.01))


def sound(**header):
    return Job(**header).run(lambda job: [job.launch(kernel, 4000) for kernel in (FAST, NORM, FAST)] and job.sync(), 3)


def kernels(job):
    return [event for event in job.events if event["cat"] == "kernel"]


@pytest.mark.parametrize(("card", "duration_us"), [(H100, 1.6e6), (MI355X, 1.6e6), (MI355X, 6000)])
def test_a_duration_past_the_next_kernel_is_clipped(read, card, duration_us):
    job = sound(deviceProperties=[card])
    kernels(job)[4]["dur"] = duration_us
    result = read(job)
    assert (result.kernel_us, result.step.time_us) == pytest.approx((36_000, 12_015), abs=5)
    assert "1 impossible duration" in result.warnings[0]


def test_kernels_that_really_overlap_are_left_alone(read):
    early = sound()  # with programmatic dependent launch
    kernels(early)[4]["dur"] = 6000
    shared = Job(deviceProperties=[MI355X]).run(
        lambda job: (job.launch(NCCL, 900, stream=9), job.launch(FAST, 500), job.sync())
    )
    for kernel in kernels(shared):
        kernel["args"]["stream"] = 0
    assert [read(job).kernel_us for job in (early, shared)] == [38_000, 6 * 1400]


def test_the_last_kernel_ends_with_a_synchronization_or_is_flagged(read):
    job = sound()
    kernels(job)[-1]["dur"] = 1.6e6
    assert read(job).kernel_us == pytest.approx(36_000, abs=5)
    job.events = [event for event in job.events if "Synchronize" not in event["name"]]
    assert "may be wrong" in read(job).warnings[0]


def test_steps_that_launch_nothing_are_never_the_only_steady_ones(read):
    works = iter([3e5, 0, 0, 0, 1e5])
    job = Job().run(lambda job: (job.launch(FAST, gpu_us), job.sync()) if (gpu_us := next(works)) else job.sync(), 5)
    assert read(job).step.count == 5


def test_starts_before_their_launches_are_mended(read):
    skewed, zeroed = sound(), sound()
    for kernel in kernels(skewed):
        kernel["ts"] -= 30_000
    for event in zeroed.events:
        event["ts"] += 1e9
    kernels(zeroed)[4]["ts"] = 0
    for job, note in ((skewed, "clock was moved"), (zeroed, "left out")):
        result = read(job)
        assert (result.step.time_us, note in result.warnings[0]) == (pytest.approx(12_015, abs=10), True)


DECODE = [(NORM, 10), (FAST, 150), ("flash_fwd_kernel", 40)] * 20
MARKS = {
    "vllm": ("execute_context_2(900)_generation_0(0)", "execute_context_0(0)_generation_16(16)"),
    "vllm, in detail": (
        "execute_900_context_2(sq900sk900sqsq405000sqsk405000)_generation_0(sq0sk0sqsq0sqsk0)",
        "execute_16_context_0(sq0sk0sqsq0sqsk0)_generation_16(sq16sk8209sqsq16sqsk8209)",
    ),
    "sglang": ("step[EXTEND bs=2 toks=900]", "step[DECODE bs=16]"),
}


def served(marks, phases="pddddpdddd_pdddd", cat="user_annotation"):
    """Prefills are launched one kernel at a time, and decodes replay a graph. At _ the server has no requests."""
    job = Job()
    for phase in phases:
        if phase == "_":
            job.now += 2e6
            continue
        with job.span(marks[phase == "d"], cat):
            if phase == "d":
                job.graph(DECODE)
            else:
                with job.span("sglang/srt/model_executor/model_runner.py(9): forward_extend", "python_function"):
                    for kernel, _ in DECODE:
                        job.launch(kernel, 30, host_us=150)
        job.launch("argmax_kernel", 10)
        job.sync()
    return job


@pytest.mark.parametrize("engine", MARKS)
def test_an_engines_prefill_and_decode_are_apart(read, engine):
    result = read(served(MARKS[engine]))
    assert [(one.phase, one.steps, one.requests, one.tokens, round(one.graph_share)) for one in result.phases] == [
        ("prefill", 3, 2, 900, 0),
        ("decode", 12, 16, 16, 1),
    ]
    assert [one.step_us for one in result.phases] == pytest.approx([9045, 4105], abs=10)
    assert (result.step.phase, [one.reason for one in result.step.left_out]) == ("decode", ["no requests"])
    [graph] = result.graphs
    assert (graph.place.calls, graph.kernels) == (12, 60)
    assert graph.parts_us == {"gemm": 3000, "attention": 800, "other_kernels": 200}
    assert "launch_bound" not in {finding.cause for finding in result.findings}

    launches = only(read(served(MARKS[engine]), phase="prefill"), "launch_bound")
    assert launches.step_saving_us.value == pytest.approx(9045 - 60 * 31, rel=0.02)
    assert ("--enforce-eager" in launches.change, "SGLang" in launches.change) == (
        engine != "sglang",
        engine == "sglang",
    )


def test_an_older_sglang_is_read_from_its_python_frames(read):
    job = served(["sglang/srt/managers/scheduler.py(1): run_batch"] * 2, cat="python_function")
    assert [(one.phase, one.steps, one.tokens) for one in read(job).phases] == [
        ("prefill", 3, None),
        ("decode", 12, None),
    ]


def test_a_ranks_phases_may_be_in_a_file_each(tmp_path, wattline):
    served(MARKS["sglang"], "ppp").save(tmp_path / "1-TP-0-EXTEND.trace.json.gz")
    served(MARKS["sglang"], "ddd").save(decode := tmp_path / "1-TP-0-DECODE.trace.json.gz")
    run = wattline("audit", tmp_path)
    assert all(words in run.out for words in ("3 prefill steps", "decode", "--phase"))
    assert "cudaGraphLaunch" in wattline("audit", tmp_path, "--phase", "decode").out
    run = wattline("audit", decode, "--phase", "prefill")
    assert (run.status, "it has decode" in run.err) == (2, True)


def test_the_profilers_start_does_not_choose_the_phase_and_a_baseline_does(tmp_path, wattline):
    job = served(MARKS["vllm"], "pddd")
    next(event for event in job.events if event["name"] == MARKS["vllm"][0]).update(ts=-1e5, dur=1e5 + 10_000)
    decoding = job.save(tmp_path / "decoding.json")
    assert audit(decoding).step.phase == "decode"
    prefilling = served(MARKS["vllm"], "pppppddd").save(tmp_path / "prefilling.json")
    assert audit(prefilling).step.phase == "prefill"
    result = wattline("audit", prefilling, "--baseline", decoding, "--json").json
    assert (result["step"]["phase"], result["comparison"]["verdict"]) == ("decode", "pass")


def test_an_engine_that_replays_graphs_is_not_told_to_turn_them_on(read):
    job = Job()
    for _ in range(4):
        with job.span(MARKS["vllm"][1], "user_annotation"):
            job.graph(DECODE)
        for _ in range(12):
            job.launch("sampling_kernel", 3, host_us=600)
        job.sync()
    result = read(job)
    [launching] = [part for part in result.critical_path if part.name == "launch_overhead"]
    assert (result.findings, "in CUDA graphs already" in launching.reason) == ([], True)

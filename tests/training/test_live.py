import gzip
import json
import os
import pickle
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from wattline.audit.timing import live_timing
from wattline.audit.trace import read_trace
from wattline.core.errors import UserError
from wattline.core.files import read_blocks
from wattline.training.live import capture, capture_command

torch = pytest.importorskip("torch")
JOB = str(Path(__file__).with_name("job.py"))


def torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where]


def counts(path, *prefixes):
    """Over the steps that were asked for, and the one before them that warms the profiler."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = [event["name"] for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    return [sum(name.startswith(prefix) for name in names) for prefix in prefixes]


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_each_rank_of_a_compiled_ddp_job_is_captured_and_then_left_alone(tmp_path, capfd, monkeypatch):
    # The ranks are forked from a launcher that has imported the compiler, which takes most of this test's time.
    (tmp_path / "sitecustomize.py").write_text(
        "import torch._dynamo, torch._inductor.config; print('the environment has its own')"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*torchrun(2), "--start-method=fork", "--run-path", JOB, "ddp", "compile"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    out, status = capture_command(command, tmp_path / "out", steps=2, warmup=2)
    printed = capfd.readouterr().out
    assert (status, sorted(path.name for path in out.iterdir())) == (0, ["rank-0.json.gz", "rank-1.json.gz"])
    assert printed.count("finished, 3 steps profiled, still profiling: False") == 2
    assert "the environment has its own" in printed
    for rank in (0, 1):
        trace = read_trace(path := out / f"rank-{rank}.json.gz", read_blocks(path, 100))
        assert trace.rank == rank
        assert min(trace.unprofiled.step_us, trace.unprofiled.issue_us) > 0
        assert trace.unprofiled.cold_steps == 1
        assert counts(trace.path, "aten::addmm", "dynamo", "_compile") == [(1 + 2) * 2, 0, 0]


def test_a_job_can_be_stopped_once_captured(tmp_path):
    from wattline.training.capture import Capture
    from wattline.training.watch import watch_job

    watch = watch_job(Capture(tmp_path, steps=1, warmup=1), stop=True)
    try:
        with pytest.raises(SystemExit, match="0"):
            train(2000)
    finally:
        watch.remove()
    assert counts(tmp_path / "rank-0.json.gz", "aten::addmm") == [1 + 1]


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model.forward,
        lambda model: torch.compile(lambda x: model(x) + 1, backend="eager"),
        compiled_in_place,
        lambda model: torch.jit.script(model),
    ],
    ids=["forward", "compiled function", "compiled in place", "scripted"],
)
def test_inference_is_captured(tmp_path, prepare):
    compile_ = torch.compile
    with capture(tmp_path, warmup=1) as taken, torch.no_grad():
        run = prepare(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)))
        for _ in range(16):
            run(torch.ones(4, 8))
    assert (counts(taken.path, "aten::addmm"), torch.compile) == ([(1 + 3) * 2], compile_)


def test_a_watched_model_can_be_saved_and_its_copy_needs_nothing_of_ours(tmp_path):
    model, x = torch.nn.Linear(8, 8), torch.ones(4, 8)
    with capture(tmp_path) as taken, torch.no_grad():
        results = [model(x) for _ in range(5)]
        saved = pickle.dumps(model)
    assert (taken.seen, b"wattline" in saved) == (2, False)
    assert torch.equal(pickle.loads(saved)(x), results[0])


def test_micro_batches_are_not_steps_though_the_optimizer_came_first(tmp_path):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capture(tmp_path, steps=1, warmup=1) as taken:
        for _ in range(10):
            for _ in range(16):
                model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    assert counts(taken.path, "aten::addmm", "Optimizer.step") == [2 * 16, 2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "no such program"),
        ([sys.executable, "-c", "raise SystemExit(3)"], "status 3 before any step"),
        ([sys.executable, "-c", "pass"], "no step was captured"),
    ],
)
def test_a_command_without_steps_says_why(wattline, tmp_path, command, message):
    run = wattline("audit", "--out", tmp_path / "out", "--", *command)
    assert (run.status, message in run.err) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_command_can_be_run_from_any_thread(tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(UserError, match="exited with status 3"):
        pool.submit(capture_command, [sys.executable, "-c", "exit(3)"], tmp_path, 3, 5).result()


def test_earlier_traces_are_not_overwritten(tmp_path):
    (tmp_path / "rank-0.json.gz").write_text("kept")
    with pytest.raises(UserError, match="already holds traces"):
        capture_command([sys.executable, "-c", "pass"], tmp_path, 3, 5)


def test_the_context_manager_replaces_its_own_trace_and_no_other(tmp_path):
    for steps in (2, 1):
        with capture(tmp_path, steps, warmup=1) as taken:
            train(11)
        assert counts(taken.path, "aten::addmm") == [1 + steps]
    taken.path.write_bytes(theirs := gzip.compress(b'{"traceEvents": []}'))
    with pytest.raises(UserError, match="left as it is"), capture(tmp_path):
        train(20)
    assert taken.path.read_bytes() == theirs


def train(steps, each=lambda step: None):
    model = torch.nn.Linear(8, 8)
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
    for step in range(steps):
        each(step)
        model(torch.ones(4, 8)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def test_the_context_manager_counts_one_of_two_optimizers_and_leaves_no_hooks(tmp_path):
    from torch.optim.optimizer import _global_optimizer_post_hooks

    build = torch.optim.Optimizer.__init__
    with capture(tmp_path) as taken:
        train(20)
    assert counts(taken.path, "aten::addmm") == [1 + 3]
    assert torch.optim.Optimizer.__init__ is build
    assert not _global_optimizer_post_hooks
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_an_optimizer_that_updates_one_group_at_a_time_makes_one_step(tmp_path):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD([{"params": [parameter]} for parameter in model.parameters()], lr=0.1)
    groups = optimizer.param_groups
    with capture(tmp_path) as taken:
        for _ in range(16):
            model(torch.ones(4, 8)).sum().backward()
            for group in groups:
                optimizer.param_groups = [group]
                optimizer.step()
    assert counts(taken.path, "aten::addmm") == [1 + 3]


def test_a_job_that_keeps_compiling_is_captured_with_its_compilations(tmp_path):
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=99), capture(tmp_path, steps=2, warmup=1, manual=True) as taken:
        for size in range(2, 25):
            double(torch.ones(size))
            taken.step()
    assert counts(taken.path, "_compile.compile_inner") == [1 + 2]


def test_a_late_compilation_starts_the_capture_again(tmp_path):
    def compile_late(step):
        if step == 8:
            torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(2))

    with capture(tmp_path, warmup=2) as taken:
        train(30, compile_late)
    assert counts(taken.path, "aten::addmm", "aten::cos") == [1 + 3, 0]


def test_a_job_that_ends_early_keeps_its_whole_steps_or_says_what_it_needed(tmp_path, capsys):
    with capture(tmp_path, warmup=1, manual=True) as taken:
        for _ in range(8):
            torch.ones(2, 2) @ torch.ones(2, 2)
            taken.step()
    assert counts(taken.path, "aten::mm") == [1]
    with capture(tmp_path / "none") as taken:
        train(4)
    assert taken.path is None
    assert "ended after 4 steps, and a capture needs 12" in capsys.readouterr().err


def timings(path):
    return read_trace(path, read_blocks(path, 100)).unprofiled


class Slow(torch.utils.data.Dataset):
    def __getitem__(self, index):
        time.sleep(0.005)
        return index


def test_later_steps_are_timed_with_their_waits_for_a_loader_which_is_then_as_it_was(tmp_path):
    fetch = torch.utils.data.dataloader._BaseDataLoaderIter.__next__
    with capture(tmp_path, warmup=1, manual=True) as taken:
        for step in torch.utils.data.DataLoader(Slow(), batch_size=None, sampler=range(40)):
            time.sleep(0.2 * (2 <= step <= 5))  # a busy machine, just as the first steps are timed
            taken.step()
            if step == 11:
                assert (timings(taken.path).step_us > 200e3, timings(taken.path).later_us) == (True, ())
    live = timings(taken.path)
    assert (len(live.later_us), min(live.later_input_us) > 5000) == (40 - 12, True)
    assert (5000 < live_timing(live).step_us.value < 50e3, live_timing(live).starved) == (True, True)
    assert torch.utils.data.dataloader._BaseDataLoaderIter.__next__ is fetch


def test_ranks_whose_clocks_differ_end_at_the_same_step(tmp_path):
    (job := tmp_path / "job.py").write_text(
        "import time, torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "clock, rate = time.perf_counter, 20 * (1 + torch.distributed.get_rank())\n"
        "time.perf_counter = lambda: rate * clock()\n"
        "model = torch.nn.Linear(8, 8)\n"
        "for _ in range(5000):\n"
        "    torch.distributed.all_reduce(model(torch.ones(8)).detach())\n"
        "    time.sleep(0.001)\n"
    )
    command = [*torchrun(2), "--start-method=fork", "--run-path", str(job)]
    out, status = capture_command(command, tmp_path / "out", steps=1, warmup=1, stop=True)
    one, other = (len(timings(out / f"rank-{rank}.json.gz").later_us) for rank in (0, 1))
    assert (status, 1 < one < 100, other) == (0, True, one)


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["", "infer", "ddp", "compile", "graphs", "ddp compile"])
def test_a_live_audit_finds_the_odd_dimension(wattline, tmp_path, options):
    """It needs the GPU to itself: a step that other work has slowed is rightly left out."""
    launcher = torchrun(1 if options == "ddp" else 2) if "ddp" in options else [sys.executable]
    run = wattline("audit", "--json", "--out", tmp_path / "out", "--", *launcher, JOB, *options.split())
    assert run.status == 0, run.err
    result = run.json
    assert (result["step"]["count"], len(result["ranks"])) == (3, 2 if options == "ddp compile" else 0)
    assert result["gpu"] == torch.cuda.get_device_name()
    assert result["split"]["tensor_matmul_us"] > 0
    if options in ("", "infer", "ddp"):  # the compiler may pad by itself
        [padding] = [finding for finding in result["findings"] if finding["cause"] == "misaligned"]
        assert "2049 to 2056" in padding["change"]
        assert all("job.py" in place["source"] and "Linear" in place["module"] for place in padding["places"])
        assert result["memory"]["peak_allocated_bytes"] > 2**25

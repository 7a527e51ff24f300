"""Each fix is applied to the simulated job, whose change in step time the audit must have predicted."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_traces import FAST, NCCL, NORM, POINTWISE, SIMT, UNALIGNED, Job, audited, only, true_step_us

from wattline.audit.run import audit


def causes(result):
    return {finding.cause for finding in result.findings}


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([5, 300, 2500]), st.sampled_from([3, 400, 1500]), st.booleans()), max_size=5))
def test_a_faster_kernel_saves_what_the_host_lets_it(others):
    def step(job, head_us=3000.0):
        job.mm(4096, 50257, 768, UNALIGNED, head_us)
        for host_us, gpu_us, waits in others:
            job.launch(NORM, gpu_us, host_us)
            if waits:
                job.sync()

    finding = only(audited(step), "misaligned")
    fixed = partial(step, head_us=3000 - finding.saving_us.value / 6)
    assert finding.step_saving_us.value == pytest.approx(true_step_us(step) - true_step_us(fixed), rel=0.12, abs=30)


def test_on_a_host_bound_step_it_saves_nothing_until_the_launches_are_fixed():
    def step(job):
        job.mm(512, 1001, 512, UNALIGNED, 90, host_us=100)
        for _ in range(20):
            job.launch(NORM, 4, host_us=100)

    result = audited(step)
    padding, launches = only(result, "misaligned"), result.findings[0]
    assert (result.step.bound, launches.cause, result.tensor_work_pays) == ("host", "launch_bound", False)
    assert padding.step_saving_us.value == launches.saving_us.value == 0
    assert padding.last_saving_us == pytest.approx(padding.saving_us.value / 6, rel=0.01)
    assert launches.step_saving_us.value == pytest.approx(2100 - (91 + 20 * 5), abs=2)
    assert result.step.saving_us.value == pytest.approx(launches.step_saving_us.value + padding.last_saving_us)


def test_a_timing_from_before_the_profiler_takes_its_slowdown_out():
    def step(job, host_us=600.0, head_us=3000.0):
        job.mm(4096, 50257, 768, UNALIGNED, head_us, host_us)
        for _ in range(7):
            job.launch(NORM, 10, host_us)

    real = partial(step, host_us=200)
    result = audited(step, wattline={"step_us": true_step_us(real), "issue_us": 8 * 200})
    assert (result.step.bound, result.step.traced_us > 4700) == ("gpu", True)
    true_us = true_step_us(real) - true_step_us(partial(real, head_us=450))
    assert only(result, "misaligned").step_saving_us.value == pytest.approx(true_us, rel=0.01)


@pytest.mark.parametrize("issue_us", [None, 3400])
def test_a_step_that_the_gpu_bounds_does_not_put_the_host_at_its_limit(tmp_path, issue_us):
    """Neither with --step-time, nor where the host was by chance timed as slower than the whole step."""

    def step(job, host_us=600.0, head_us=3000.0):
        job.mm(4096, 50257, 768, UNALIGNED, head_us, host_us)
        for _ in range(7):
            job.launch(NORM, 10, host_us)

    step_us = true_step_us(real := partial(step, host_us=310))
    job = Job(wattline={"step_us": step_us, "issue_us": issue_us} if issue_us else None).run(step)
    result = audit(job.save(tmp_path / "t.json"), timed_us=None if issue_us else step_us)
    assert (result.step.bound, result.findings[0].cause) == ("gpu", "misaligned")
    assert result.findings[0].step_saving_us.value == pytest.approx(
        step_us - true_step_us(partial(real, head_us=450)), rel=0.1
    )


def test_channels_last_mends_an_upsampling_whose_atomic_adds_queue():
    def step(job, upsampling_us):
        job.launch("void cudnn::engines_precompiled::nchwToNhwcKernel<__half>(int)", 500)
        for shape, gpu_us in zip(([8, 256, 64, 64], [8, 24, 512, 512]), upsampling_us, strict=True):
            kernel = "void at::native::upsample_bilinear2d_backward_out_frame<float, float>(unsigned long)"
            job.op("aten::upsample_bilinear2d_backward", [shape], kernel, gpu_us, dtype="float")

    # As an H200 ran them. In NHWC the first took 1,102 µs; the second, at a small scale, has nothing to gain.
    saving = only(audited(partial(step, upsampling_us=(17250, 2043))), "layout").saving_us
    assert saving.value / 6 == pytest.approx(500 + 17250 - 1102, rel=0.01)


def test_waits_for_data_and_for_values(unlimited):
    def step(job, load_us=5000, waits=True):
        with job.span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation"):
            job.now += load_us
        job.mm(8192, 8192, 8192, FAST, 1400)
        if waits:
            with job.span("train.py(7): log", "python_function"), job.span("aten::_local_scalar_dense"):
                job.sync()

    result = audited(step, passport=unlimited)  # as the simulated job has no power limit
    for cause, fixed in (("data_loader", partial(step, load_us=0)), ("synchronization", partial(step, waits=False))):
        assert only(result, cause).step_saving_us.value == pytest.approx(
            true_step_us(step) - true_step_us(fixed), abs=3
        )
    place = only(result, "synchronization").places[0]
    assert (place.operator, place.source, place.calls) == ("aten::item", "train.py(7): log", 6)
    assert result.step.saving_us.value == pytest.approx(true_step_us(step) - 1401, abs=3)


@pytest.mark.parametrize(
    ("work", "load_us", "lost_us"),
    [
        (lambda job: job.mm(8192, 8192, 8192, FAST, 1400), 1400, (100, 250)),  # 778 TFLOP/s at half duty, 685 at full
        (lambda job: job.mm(8192, 8192, 8192, FAST, 1400, dtype="float"), 1400, (100, 250)),  # in TF32
        (lambda job: [job.mm(8192, 8192, 8192, FAST, 1600) for _ in range(200)], 300_000, (5_000, 35_000)),
        (lambda job: (job.mm(8192, 8192, 8192, FAST, 1400), job.launch(NCCL, 10_000)), 3000, (0, 0)),
        (lambda job: job.mm(4096, 50257, 768, UNALIGNED, 3000), 3000, (0, 0)),
        (lambda job: (job.launch("flash_fwd_kernel", 2800), job.mm(4096, 4096, 4096, FAST, 180)), 3000, (0, 0)),
        (lambda job: job.launch(NCCL, 2000), 3000, (0, 0)),
        (lambda job: (job.mm(64, 64, 64, FAST, 0), job.launch(FAST, 0)), 3000, (0, 0)),
    ],
    ids=["dense", "tf32", "throttled already", "communicating", "slow kernel", "no shapes", "no GEMM", "no time"],
)
def test_only_dense_gemms_that_rested_lose_to_the_power_limit(work, load_us, lost_us):
    def step(job):
        with job.span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation"):
            job.now += load_us
        work(job)
        job.sync()

    saving = only(audited(step, 2), "data_loader").step_saving_us
    assert lost_us[0] - 1 <= load_us - saving.value <= lost_us[1] + 1
    assert saving.high == pytest.approx(load_us, abs=1)


def test_a_fusion_leaves_the_hosts_own_work_between_its_kernels():
    def step(job, length=5):
        for place in range(length):
            job.op("aten::tanh", [[8192, 8192]], POINTWISE, 90, host_us=10 if place else 50_000)
        job.sync()

    true_us = true_step_us(step) - true_step_us(partial(step, length=1))
    assert only(audited(step), "unfused_elementwise").step_saving_us.value == pytest.approx(true_us, rel=0.1)


def test_a_timing_shorter_than_the_steps_kernels_is_not_believed():
    result = audited(lambda job: job.mm(8192, 8192, 8192, FAST, 1400), wattline={"step_us": 10, "issue_us": 10})
    assert result.step.time_us == pytest.approx(1400, rel=0.01)
    assert "set_device" in result.warnings[0]


def test_a_pageable_copy_takes_its_wait_with_it():
    def step(job):
        with job.span("aten::copy_"):
            job.launch(
                "Memcpy HtoD (Pageable -> Device)", 5000, cat="gpu_memcpy", call="cudaMemcpyAsync", bytes=5 * 10**7
            )
            job.sync()
        job.mm(8192, 8192, 8192, FAST, 1400)

    result = audited(step)
    assert "synchronization" not in causes(result)
    assert 3000 < only(result, "pageable_copy").step_saving_us.value < 4300
    assert (result.transfers.to_gpu_us, result.transfers.pageable_us, result.kernel_us) == (5000, 5000, 6 * 1400)


def test_communication_is_split_into_hidden_and_exposed():
    def step(job):
        job.mm(8192, 8192, 8192, FAST, 1400, host_us=400)
        job.launch(NCCL, 2000, host_us=400, stream=20)
        job.sync()

    result = audited(step)
    assert result.split.overlapped_communication_us == pytest.approx(1000, abs=1)
    assert result.split.exposed_communication_us == pytest.approx(1000, abs=1)
    saving = only(result, "communication").step_saving_us
    assert (result.step.bound, saving.low, saving.high) == ("communication", 0, pytest.approx(1000, abs=5))


def test_fp32_attention_is_fused_and_not_also_counted_as_precision_or_a_chain():
    scores, rows = [64, 1024, 1024], [64, 1024, 64]

    def step(job):
        job.op("aten::bmm", [rows, [64, 64, 1024]], SIMT, 300, dtype="float")
        job.op("aten::div", [[4, 16, 1024, 1024]], POINTWISE, 200, dtype="float")
        job.op("aten::add", [[4, 16, 1024, 1024], [1024, 1024]], POINTWISE, 200, dtype="float")
        job.op("aten::_softmax", [[4, 16, 1024, 1024]], "softmax_warp_forward", 200, dtype="float")
        job.op("aten::bmm", [scores, rows], SIMT, 300, dtype="float")

    assert causes(audited(step)) == {"unfused_attention"}
    classifier = audited(lambda job: job.op("aten::_softmax", [scores], "softmax_warp_forward", 200))
    assert not classifier.findings


def test_a_chain_becomes_one_pass_and_lone_kernels_stay():
    shape = [8192, 8192]

    def step(job, length):
        for _ in range(length):
            job.op("aten::tanh", [shape], POINTWISE, 90)
        job.launch(NORM, 90)

    assert only(audited(partial(step, length=5)), "unfused_elementwise").saving_us.value / 6 == pytest.approx(
        4 * 90, rel=0.05
    )
    assert not audited(partial(step, length=1)).findings


@pytest.mark.parametrize("dims", [[[[10_000, 10_000]]], [[]]], ids=["shapes", "too many tensors for shapes"])
def test_foreach_adam_is_priced_from_its_size_or_its_time(dims):
    def step(job):
        with job.span("Optimizer.step#AdamW.step", "user_annotation"):
            for name, passes in (("mul_", 4), ("lerp_", 3), ("addcmul_", 3), ("sqrt", 2), ("div_", 4), ("addcdiv_", 4)):
                job.op(
                    f"aten::_foreach_{name}", dims, "multi_tensor_apply_kernel<float>", 142 * passes, dtype="TensorList"
                )

    fused_us = 11.5e-6 * 1e8  # a parameter takes 11.5 ps on an H100
    assert only(audited(step), "unfused_optimizer").saving_us.value / 6 == pytest.approx(20 * 142 - fused_us, rel=0.1)


def test_a_loop_of_matvecs_is_told_from_a_stack_of_layers():
    def step(job, layered):
        for layer in range(16):
            with job.span(f"nn.Module: Linear_{layer * layered}", "python_function"):
                job.mm(1, 8192, 8192, FAST, 48)

    loop, stack = (only(audited(partial(step, layered=layered), 1), "matvec") for layered in (False, True))
    assert (loop.tradeoff, stack.tradeoff) == (False, True)
    assert loop.saving_us.value == pytest.approx(15 * 48, rel=0.03)


def test_quantizing_is_for_inference_and_stays_out_of_the_total():
    def step(job, trains=False):
        job.mm(16, 28672, 4096, FAST, 85.3)
        with job.span("autograd::engine::evaluate_function: MmBackward0" if trains else "other"):
            job.now += 1

    result = audited(step)
    assert only(result, "quantize").saving_us.holds(6 * (85.3 - 46.8))  # GemLite's W8A8 on an H100
    assert result.step.saving_us.value == 0
    assert not audited(partial(step, trains=True)).findings


def test_a_backward_gemm_has_the_source_line_of_its_forward_one():
    def step(job):
        number = {"Sequence number": job.ids}
        frames = ("model.py(12): forward", "nn.Module: Linear_3", "torch/nn/modules/linear.py(124): forward")
        with (
            job.span(frames[0], "python_function"),
            job.span(frames[1], "python_function"),
            job.span(frames[2], "python_function"),
        ):
            job.mm(4096, 1001, 768, UNALIGNED, 80, **number)
        with job.span("autograd::engine::evaluate_function: MmBackward0", **number):
            job.mm(4096, 768, 1001, UNALIGNED, 80)

    places = only(audited(step), "misaligned").places
    assert [(place.source, place.module) for place in places] == [("model.py(12): forward", "Linear_3")] * 2


def test_an_odd_batch_on_a_fast_kernel_is_no_finding_and_names_alone_are_enough_for_one():
    assert "misaligned" not in causes(audited(lambda job: job.mm(4097, 768, 768, FAST, 300)))
    bare = audited(lambda job: (job.launch(UNALIGNED, 3340), job.launch(SIMT, 6195)))
    assert only(bare, "misaligned").saving_us.holds(6 * (3340 - 445))  # as in the pair of H100 traces
    assert bare.flops is None
    assert "record_shapes=True" in bare.warnings[0]


def test_flash_attn_and_grouped_gemms_have_flops():
    queries, keys = [2, 512, 16, 64], [2, 512, 4, 64]  # flash-attn puts tokens before heads

    def step(job):
        causal = ["", "", "", "0.", "0.125", "True"]
        job.op("flash_attn::_flash_attn_forward", [queries, keys, keys], "flash_fwd_kernel", 30, values=causal)
        job.op("aten::_grouped_mm", [[4096, 512], [8, 512, 1024]], FAST, 20)
        job.op("aten::_grouped_mm", [[512, 4096], [4096, 1024]], FAST, 20)

    flops = audited(step).flops
    assert flops.attention == pytest.approx(4 * 2 * 16 * 512 * 512 * 64 / 2, rel=0.01)
    assert (flops.matmul, flops.coverage) == pytest.approx((2 * 2 * 4096 * 512 * 1024, 1))

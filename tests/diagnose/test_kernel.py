"""Kernel lines of our own making, in the formats that the drivers print."""

import pytest
from made_logs import START_S, kinds, read, smi_csv, steady

from wattline.diagnose.node import gpu_faults, live_findings, server_faults, xid_action
from wattline.diagnose.remedies import KINDS
from wattline.diagnose.verdict import diagnose
from wattline.telemetry.logs.join import join_logs
from wattline.telemetry.logs.kernel_log import KernelScan
from wattline.telemetry.logs.kernel_rules import RULES
from wattline.telemetry.logs.log import XidEvent

GPU, NIC, PORT = "0000:4c:00.0", "mlx5_core 0000:a1:00.0", "pcieport 0000:4a:02.0"
XID, SXID = "NVRM: Xid (PCI:0000:4c:00): ", "nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): "
REFUSED = "NVRM: refcntRequestReference_IMPL: Failed to enter state 1 (current state: 0, status:"
LOADED = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.65.06"
PROBED, UP, DOWN = f"{NIC}: firmware version: 28.39.1002", f"{NIC} ib3: Link up", f"{NIC} ib3: Link down"
DEAD = f"{NIC}: poll_health:812:(pid 0): Fatal error 3 detected"
CORRECTED = f"{PORT}: PCIe Bus Error: severity=Correctable, type=Physical Layer, (Receiver ID)"
STAMPS = [
    "[{t:12.6f}] ",
    "4,{n},{t:.0f}000000,-;",
    "Mar  3 10:{m:02}:{s:02} n1 kernel: [{t:.6f}] ",
    "2026-03-03T10:{m:02}:{s:02}+0000 n1 kernel: ",
    "[Tue Mar  3 10:{m:02}:{s:02} 2026] ",
    "kern  :err   : 2026-03-03T10:{m:02}:{s:02},000100+00:00 ",
    "",
]


def dmesg(*lines, stamp=STAMPS[0], step_s=1):
    times = ((n, 100 + n * step_s) for n in range(len(lines)))
    return "".join(f"{stamp.format(n=n, t=t, m=t // 60, s=t % 60)}{lines[n]}\n" for n, t in times)


def judged(text):
    scan = KernelScan()
    scan.feed(text)
    return diagnose(join_logs([scan.log()]))


def verdicts(text):
    result = judged(text)
    parts = [("gpu", gpu) for gpu in result.gpus] + [("server", server) for server in result.servers]
    return {f"{owner} {found.kind} {found.severity}" for owner, part in parts for found in part.findings}


CASES = [
    ([f"{SXID}24007, Fatal, Link 12 sourcetrack timeout error (First)"], "server sxid_fatal fail"),
    ([f"{SXID}20034, Severity 1 Engine instance 12 Sub-engine instance 00"], "server sxid_fatal fail"),
    (
        [f"{SXID}12028, Non-fatal, Link 8 egress non-posted PRIV error", f"{SXID}12028, Data {{0x0, 0x1}}"],
        "server sxid_stall warn",
    ),
    (
        [f"{SXID}22013, Non-fatal, Link 8 Minion Link DLREQ interrupt", f"{SXID}22013, Severity 0 Engine"],
        "server sxid_harmless note",
    ),
    ([f"{SXID}20009, Non-fatal, Link 8 RX Short Error Rate"], "server sxid warn"),
    ([f"{SXID}24007, Fatal, Link 12 sourcetrack timeout error", LOADED], "server sxid_fatal note"),
    ([f"nvidia {GPU}: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible"], "gpu pcie_fatal fail"),
    ([f"{PORT}: AER: Uncorrected (Non-Fatal) error received: {GPU}"], "server pcie_uncorrected warn"),
    ([f"{PORT}: DPC: containment event, status:0x1f01 source:0x0000"], "server pcie_fatal fail"),
    ([f"{PORT}: AER: device recovery failed", LOADED], "server pcie_fatal fail"),
    ([CORRECTED] * 3, "server pcie_corrected note"),
    ([CORRECTED] * 150, "server pcie_corrected warn"),
    ([f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x24:0x72:1436)"], "gpu start_failed fail"),
    ([f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x24:0x72:1436)", LOADED], "gpu start_failed note"),
    (
        [f"NVRM: The NVIDIA GPU {GPU}", "NVRM: (PCI ID: 10de:2330) installed in this system has", LOADED],
        "gpu start_failed fail",
    ),
    ([f"nvidia: probe of {GPU} failed with error -1", LOADED], "gpu start_failed fail"),
    (["NVRM: None of the NVIDIA devices were initialized."], "server driver_failed fail"),
    ([DEAD], "server adapter_failed fail"),
    ([DEAD, f"{NIC}: mlx5_health_try_recover:354:(pid 71): health recovery succeeded"], "server adapter_failed warn"),
    ([DEAD, "mlx5_core 0000:b1:00.0: health recovery succeeded"], "server adapter_failed fail"),
    (
        [f"{NIC}: wait_func:1132:(pid 9): CREATE_QP(0x500) timeout. Will cause a leak of a command resource"],
        "server adapter_failed fail",
    ),
    ([f"{NIC}: Port module event[error]: module 0, Cable error, High Temperature"], "server adapter_hot warn"),
    ([PROBED, UP, DOWN], "server link_down warn"),
    ([PROBED, UP, DOWN, UP], "server link_down note"),
    ([PROBED, *[UP, DOWN] * 3, UP], "server link_down warn"),
    ([f"amdgpu {GPU}: amdgpu: 2 uncorrectable hardware errors detected in umc block"], "gpu ecc_uncorrected fail"),
    (
        [f"amdgpu {GPU}: amdgpu: GPU reset begin!", f"amdgpu {GPU}: amdgpu: GPU reset(1) succeeded!"],
        "gpu gpu_hang warn",
    ),
    (["EDAC MC2: 1 UE memory read error on CPU_SrcID#1_MC#0_Chan#1_DIMM#0"], "server host_hardware fail"),
    ([f"NVRM: GPU {GPU}: the frobnicator failed to settle"], "gpu unknown_error warn"),
    (["NVRM kgspInitRm_IMPL: cannot bootstrap riscv/gsp: 0x65"], "server start_failed fail"),
    ([f"{XID}45, pid=7, name=python, Ch 00000004 caused by previous Xid 79"], "gpu xid fail"),
    ([f"{SXID}19084, Data {{0x00000001, 0x00000000}}"], "server sxid_stall warn"),
    (["NVRM: knvlinkDiscover_GB100: Getting peer3's postRxDetLinkMask failed!"], "server fabric_failed fail"),
    (["nvidia-uvm: uvm encountered global fatal error 0x60, requiring os reboot"], "server needs_reset fail"),
    (["RIP: 0010:_nv012345rm+0x10/0x90 [nvidia]"], "server unknown_error warn"),
    (["{2}[Hardware Error]: event severity: recoverable"], "server host_recovered warn"),
    (
        ["amdgpu: qcm fence wait loop timeout expired", f"amdgpu {GPU}: amdgpu: GPU reset(2) succeeded!"],
        "server gpu_hang warn",
    ),
    (["n1:7:9 [2] net_ib.cc:90 NCCL WARN NET/IB : mlx5_3:1 Got async event : port error"], "server job_network warn"),
    (["RuntimeError: CUDA error: uncorrectable ECC error encountered"], "server job_hardware warn"),
    (["NVRM: the frobnicator is at 7"], "server unknown_message note"),
]


@pytest.mark.parametrize(("lines", "expected"), CASES, ids=range(len(CASES)))
def test_a_fault_is_judged_alike_under_every_stamp(lines, expected):
    assert [verdicts(dmesg(*lines, stamp=stamp)) for stamp in STAMPS] == [{expected}] * len(STAMPS)


def test_a_message_of_several_lines_is_quoted_whole():
    lines = [f"NVRM: The NVIDIA GPU {GPU}", "NVRM: (PCI ID: 10de:2330) has", "NVRM: fallen off the bus and is mute."]
    result = judged(dmesg(*lines))
    assert f"{GPU} (PCI ID: 10de:2330) has fallen off the bus" in result.gpus[0].findings[0].evidence
    assert not result.servers[0].findings


def test_a_healthy_boot_has_no_finding():
    lines = [
        "Linux version 6.8.0-45-generic",
        f"{PORT}: AER: enabled with IRQ 44",
        f"{PORT}: DPC: error containment capabilities: Int Msg #0, RPExt+ PoisonedTLP+",
        "EDAC MC0: Giving out device to module skx_edac controller Skylake Socket#0 IMC#0",
        PROBED,
        f"{NIC}: 504.112 Gb/s available PCIe bandwidth (32.0 GT/s PCIe x16 link)",
        f"{NIC}: Port module event: module 0, Cable unplugged",
        DOWN,
        "nvidia: module verification failed: signature and/or required key missing - tainting kernel",
        "nvidia-nvlink: Nvlink Core is being initialized, major device number 508",
        "nvidia-nvswitch: Probing device 0000:c5:00.0, Vendor Id = 0x10de, Device Id = 0x22a3, Class = 0x68000",
        LOADED,
        "NVRM: Persistence mode is deprecated and will be removed in a future release.",
        "NVRM: gpuClearFbhubPoisonIntrForBug2924523_GA100: FBHUB Interrupt detected. Clearing it.",
        f"{REFUSED} 0x00000056)",
        f"amdgpu {GPU}: amdgpu: 0 uncorrectable hardware errors detected in umc block",
    ]
    assert verdicts(dmesg(*lines)) == set()
    for harmless in (lines[-4], "NVRM: Your system is not currently configured to drive a VGA console"):
        assert verdicts(dmesg(harmless, f"{REFUSED} 0x00000065)")) == {"server unknown_error warn"}


def test_every_rule_names_a_known_kind_and_marks():
    marks = {rule.mark for rule in RULES}
    assert {rule.kind for rule in RULES} - {""} <= set(KINDS)
    assert {name for rule in RULES for name in (*rule.until, rule.recovers, rule.unless_after)} <= marks


@pytest.mark.parametrize(
    ("action", "codes"),
    [
        ("drain", [46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 150, 151, 155, 156, 158]),
        ("keep", [8, 11, 13, 31, 32, 37, 39, 43, 44, 45, 63, 68, 69, 92, 93, 94, 121, 126, 137, 141, 157, 160, 161]),
        ("retest", [1, 61, 78, 142, 144, 145, 149, 159, 999]),
    ],
)
def test_a_bare_xid_takes_the_catalogues_action(action, codes):
    assert {xid_action(XidEvent(code=code)) for code in codes} == {action}


@pytest.mark.parametrize(
    ("line", "severity"),
    [
        ("146, TLW_CTRL Fatal XC1 i0 Link 03 (0x00000009 0x00000004 0x00000000 0x00000000)", "fail"),
        ("146, TLW_CTRL Nonfatal XC0 i0 Link 03 (0x00000009 0x00000001 0x00000000 0x00000000)", "note"),
        ("144, pid=5, name=python, SAW_MVB Nonfatal XC0 i0 Link 00 (0x00000001 0x00000004)", "note"),
        ("149, NETIR_LINK_EVT Fatal XC0 i0 Link 02 (0x00a00011 0x00000000 0x00000000)", "fail"),
        ("149, NETIR_LINK_EVT Fatal XC0 i0 Link 02 (0x02600011 0x00000000 0x00000000)", "note"),
        ("74, NVLink: fatal error detected on link 3(0x0, 0x0, 0x10000, 0x0, 0x0, 0x0, 0x0)", "fail"),
        ("74, NVLink: fatal error detected on link 3(0x0, 0x0, 0x0, 0x0, 0x100000, 0x0, 0x0)", "note"),
        ("154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "fail"),
        ("154, GPU recovery action changed from 0x3 (Drain P2P) to 0x0 (None)", "note"),
    ],
)
def test_an_xids_own_words_decide(line, severity):
    assert verdicts(dmesg(XID + line)) == {f"gpu xid {severity}"}


def test_harmless_xids_that_keep_coming_warn():
    def exception(tpc):
        return f"{XID}13, Graphics SM Warp Exception on (GPC 2, TPC {tpc}, SM 0): Illegal Instruction Encoding"

    assert verdicts(dmesg(*[exception(4)] * 9)) == verdicts(dmesg(exception(4), exception(5), step_s=900))
    assert verdicts(dmesg(*[exception(4)] * 9)) == {"gpu xid note"}
    assert verdicts(dmesg(*[exception(4)] * 2, step_s=900)) == {"gpu xid warn"}
    assert verdicts(dmesg(*[f"{XID}92, High single-bit ECC error rate"] * 5, step_s=900)) == {"gpu xid warn"}
    assert verdicts(dmesg(*[f"{XID}31, MMU Fault"] * 30, step_s=900)) == {"gpu xid note"}


def test_an_unknown_line_is_shown_and_is_never_health(tmp_path):
    result = diagnose(read(tmp_path, dmesg("NVRM: the frobnicator is at 7"), smi_csv(steady())))
    assert (result.health, result.gpus[0].health) == ("unknown", "unknown")
    assert "the frobnicator is at 7" in result.servers[0].findings[0].evidence


def test_a_ports_error_is_laid_on_the_gpu_below_it(tmp_path):
    text = dmesg(f"{PORT}: AER: Uncorrected (Fatal) error received: {GPU}")
    gpus = diagnose(read(tmp_path, text, f"gpu,bus_id,temp_c\n0,0000:19:00.0,50\n1,{GPU},50\n")).gpus
    assert [kinds(gpu) for gpu in gpus] == [[], ["pcie_fatal"]]


def test_time_alone_does_not_mend_a_dead_adapter():
    assert verdicts(dmesg(DEAD, CORRECTED, "eth0: up", step_s=200_000)) == {"server adapter_failed fail"}


def test_a_follower_dates_lines_by_its_own_clock_and_folds_a_flood():
    scan = KernelScan()
    assert not scan.feed("6,1,5,-;eth0: renamed\n", START_S)
    assert scan.feed(f"4,2,9,-;{XID}119, pid=3, name=x, Timeout\n" * 500, START_S)
    (gpu,) = scan.log(START_S + 60).gpus
    assert [(xid.code, xid.count, xid.age_s) for xid in gpu.xids] == [(119, 500, 60)]
    later = scan.log(START_S + 2 * 86400)
    assert [gpu_faults(gpu)[0].action, gpu_faults(later.gpus[0])[0].action] == ["drain", "retest"]
    assert server_faults(later.servers[0]) == []


def test_the_live_node(tmp_path):
    (kmsg := tmp_path / "kmsg").write_text(dmesg(f"{XID}79, GPU has fallen off the bus.", DEAD, stamp="3,{n},0,-;"))
    found = live_findings(None, kmsg, tmp_path)
    assert {bus: [each.kind for each in own] for bus, own in found.items()} == {
        GPU[:-2]: ["xid"],
        None: ["adapter_failed"],
    }
    assert live_findings(2e10, kmsg, tmp_path) == live_findings(None, tmp_path / "none", tmp_path) == {None: []}

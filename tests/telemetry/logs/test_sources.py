"""Each tool's own format, in small samples written for these tests."""

import json

import pytest
from made_logs import START_S, read

from wattline.core.errors import UserError
from wattline.telemetry.logs.log import Collective, NvLink
from wattline.telemetry.logs.own import read_local

DMON = """\
#Date       Time        gpu    pwr  gtemp  mtemp     sm    mem   mclk   pclk  pviol  tviol
#YYYYMMDD   HH:MM:SS    Idx      W      C      C      %      %    MHz    MHz      %   bool
 20260101   00:00:00      0    250     61      -     99     40   1593   1410     35      0
 20260101   00:00:00      1     60     33      -      0      0   1593    210      0      0
 20260101   00:00:01      0    255     62      -    100     41   1593   1395      0      1
 20260101   00:00:01      1     61     33      -      0      0   1593    210      0      0
"""
DCGMI = """\
#Entity   TMPTR   POWER     TENSO
ID        C       W
GPU 0     61      250.125   0.412
GPU 1     33      60.500    N/A
GPU 0     62      255.250   0.415
GPU 1     33      61.000    N/A
"""
QUERY = """\
==============NVSMI LOG==============

Timestamp                                 : Thu Jan  1 00:00:05 2026
Driver Version                            : 470.82.01
CUDA Version                              : 11.4

Attached GPUs                             : 1
GPU 00000000:3B:00.0
    Product Name                          : Tesla V100-SXM2-32GB
    GPU UUID                              : GPU-1b2c
    PCI
        GPU Link Info
            Link Width
                Max                       : 16x
                Current                   : 8x
    Clocks Throttle Reasons
        Idle                              : Not Active
        SW Power Cap                      : Active
        HW Slowdown                       : Not Active
            HW Thermal Slowdown           : Not Active
    Ecc Errors
        Volatile
            Double Bit
                Total                     : 2
        Aggregate
            Double Bit
                Total                     : 9
    Temperature
        GPU Current Temp                  : 71 C
        GPU Shutdown Temp                 : 90 C
        GPU Max Operating Temp            : 83 C
    Power Readings
        Power Draw                        : 288.40 W
        Power Limit                       : 300.00 W
    Voltage
        Graphics                          : 912.500 mV
"""
XML = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log><timestamp>Thu Jan  1 00:00:0{0} 2026</timestamp><attached_gpus>1</attached_gpus>
<gpu id="00000009:01:00.0"><product_name>NVIDIA GH200 480GB</product_name>
<temperature><gpu_temp>5{0} C</gpu_temp><gpu_temp_tlimit>3{1} C</gpu_temp_tlimit></temperature>
<gpu_power_readings><power_draw>40{0}.50 W</power_draw></gpu_power_readings>
<module_power_readings><power_draw>650.00 W</power_draw></module_power_readings></gpu></nvidia_smi_log>
"""
BOX = """\
Thu Jan  1 00:00:05 2026
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 570.86.10              Driver Version: 570.86.10      CUDA Version: 12.8     |
|-----------------------------------------+------------------------+----------------------+
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|                                         |                        |               MIG M. |
|=========================================+========================+======================|
|   0  NVIDIA RTX 6000 Ada Gene...    On  |   00000000:16:00.0 Off |                    3 |
| 45%   71C    P2            288W /  300W |   40100MiB /  49140MiB |     97%      Default |
|                                         |                        |                  N/A |
+-----------------------------------------+------------------------+----------------------+
|   1  NVIDIA A30                     On  |   00000000:34:00.0 Off |                    0 |
| N/A   33C    P0             29W /  165W |      50MiB /  24576MiB |     N/A      Default |
|                                         |                        |              Enabled |
+-----------------------------------------+------------------------+----------------------+
|   2  NVIDIA A30                     On  |   00000000:52:00.0 N/A |                 ERR! |
|ERR!  ERR! ERR!             ERR! /  ERR! |       0MiB /  24576MiB |    ERR!      Default |
|                                         |                        |                 ERR! |
+-----------------------------------------+------------------------+----------------------+
| Processes:                                                                              |
|    0   N/A  N/A            4100      C   python                                20000MiB |
|    0   N/A  N/A            4200      C   python                                20000MiB |
|    0   N/A  N/A             900      G   /usr/lib/xorg/Xorg                        4MiB |
"""
SCRAPE = """\
# TYPE DCGM_FI_DEV_GPU_TEMP gauge
DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-a",Hostname="n1",GPU_I_ID="1"} 61
DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-a",Hostname="n1",GPU_I_ID="2"} 61
DCGM_FI_DEV_FB_USED{gpu="0",UUID="GPU-a",Hostname="n1",GPU_I_ID="1"} 1000
DCGM_FI_DEV_FB_USED{gpu="0",UUID="GPU-a",Hostname="n1",GPU_I_ID="2"} 500
DCGM_FI_DEV_GPU_TEMP{gpu="1",UUID="GPU-b",Hostname="n1"} 2147483632
DCGM_FI_DEV_POWER_USAGE{gpu="1",UUID="GPU-b",Hostname="n1"} 140737488355328
DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{gpu="1",UUID="GPU-b",Hostname="n1"} 9223372036854775792
DCGM_FI_DEV_PCIE_REPLAY_COUNTER{gpu="1",UUID="GPU-b",Hostname="n1"} 2147483634
DCGM_FI_DEV_SM_CLOCK{gpu="1",UUID="GPU-b",Hostname="n1"} 1410
"""
NCCL = """\
# nThread 1 nGpus 2 minBytes 8 maxBytes 1073741824 step: 2(factor)
#  Rank  0 Group  0 Pid  11 on n1 device  0 [0x18] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid  11 on n1 device  1 [0x2a] NVIDIA H100 80GB HBM3
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
           8             2     float     sum      -1    10.51    0.00    0.00      0    10.40    0.00    0.00      0
  1073741824     268435456     float     sum      -1   3200.0  335.54  335.54      0   3190.0  336.60  336.60      0
# Out of bounds values : 0 OK
"""
THERMAL = {
    "@odata.id": "/redfish/v1/Chassis/1/Thermal",
    "Temperatures": [
        {"Name": "PSU1 Inlet", "ReadingCelsius": 35},
        {"Name": "Board Inlet", "ReadingCelsius": "24", "UpperThresholdCritical": 45},
        {"Name": "GPU1 Temp", "ReadingCelsius": 66, "Status": {"Health": "OK"}},
        {"Name": "CPU2", "ReadingCelsius": 0, "Status": {"State": "Absent"}},
    ],
    "Fans": [{"Name": "Fan 3", "Reading": 300, "ReadingUnits": "RPM", "LowerThresholdCritical": 600}],
}
SAVED = {
    "as printed": str,
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "pasted": lambda text: f"```\n{text}\n```\n",
}


@pytest.fixture(params=SAVED)
def reads(request, tmp_path):
    return lambda *texts, **options: read(tmp_path, *map(SAVED[request.param], texts), **options)


def last(gpu, *channels):
    return [gpu.series.last(name) for name in channels]


def test_dmon(reads):
    busy, idle = reads(DMON).gpus
    assert (list(busy.series.time_s), list(busy.series["reasons"])) == ([START_S, START_S + 1], [4, 0x20])
    assert last(busy, "power_w", "temp_c", "mem_temp_c", "mem_util_pct", "sm_clock_mhz") == [255, 62, None, 41, 1395]
    assert idle.peaks == {"temp_c": 33, "power_w": 61}


def test_dcgmi_dmon(reads):
    busy, idle = reads(DCGMI, interval="5s").gpus
    assert (list(busy.series.time_s), last(busy, "power_w", "tensor_active")) == ([0, 5], [255.25, 0.415])
    assert "tensor_active" not in idle.series


def test_the_query_of_an_older_driver(reads):
    (gpu,) = reads(QUERY).gpus
    assert (gpu.name, gpu.bus, gpu.driver, gpu.cuda) == ("Tesla V100-SXM2-32GB", "0000:3b:00", "470.82.01", "11.4")
    assert last(gpu, "temp_c", "slowdown_c", "power_w", "power_limit_w", "reasons") == [71, 83, 288.4, 300, 4]
    assert last(gpu, "ecc_uncorrected", "pcie_width", "pcie_max_width", "voltage_v") == [2, 8, 16, 0.9125]


def test_xml_in_a_loop_with_a_margin_and_a_modules_power(reads):
    (gpu,) = reads(XML.format(1, 6) + XML.format(2, 5)).gpus
    assert (list(gpu.series["power_w"]), list(gpu.series["slowdown_c"])) == ([401.5, 402.5], [87, 87])


def test_the_box_in_a_loop(reads):
    busy, split, lost = reads(BOX + "\n" + BOX.replace(":05 ", ":07 ").replace("71C", "72C")).gpus
    assert (busy.name, busy.bus, busy.driver, busy.cuda) == (
        "NVIDIA RTX 6000 Ada Gene",
        "0000:16:00",
        "570.86.10",
        "12.8",
    )
    assert (list(busy.series.time_s - START_S), list(busy.series["temp_c"])) == ([5, 7], [71, 72])
    assert last(busy, "fan_pct", "power_w", "power_limit_w", "mem_used_mib", "gpu_util_pct") == [
        45,
        288,
        300,
        40100,
        97,
    ]
    assert last(busy, "ecc_uncorrected", "processes", "mig", "lost") == [3, 2, 0, 0]
    assert (last(split, "mig", "gpu_util_pct", "temp_c"), last(lost, "lost", "temp_c")) == ([1, None, 33], [1, None])


def test_a_scrape_with_mig_instances_and_blank_values(reads):
    split, blank = reads(SCRAPE).gpus
    assert (split.label, last(split, "temp_c", "mem_used_mib", "mig")) == ("n1 GPU 0", [61, 1500, 1])
    assert list(blank.series.readings) == ["sm_clock_mhz"]


def test_scrapes_in_a_row_and_the_first_exporters_names(reads):
    page = '# TYPE dcgm_gpu_temp gauge\ndcgm_gpu_temp{{gpu="0",uuid="GPU-a"}} {}\n'
    (gpu,) = reads(page.format(50) + page.format(55), interval="30s").gpus
    assert (list(gpu.series.time_s), list(gpu.series["temp_c"])) == ([0, 30], [50, 55])


@pytest.mark.parametrize(
    "names",
    [
        ("vllm:kv_cache_usage_perc", "vllm:num_requests_waiting"),
        ("vllm:gpu_cache_usage_perc", "vllm:num_requests_waiting"),
        ("sglang:token_usage", "sglang:num_queue_reqs"),
        ("sglang_token_usage", "sglang_num_queue_reqs"),
    ],
)
def test_engines_take_the_fullest_cache_and_every_queue(tmp_path, names):
    text = '{0}{{engine="0"}} 0.5\n{0}{{engine="1"}} 0.95\n{1}{{engine="0"}} 3\n{1}{{engine="1"}} 4\n'.format(*names)
    assert last(read(tmp_path, text).servers[0], "kv_usage", "requests_waiting") == [0.95, 7]


def test_redfish(reads):
    log = reads(json.dumps(THERMAL, indent=1))
    assert [(s.name, s.kind, s.value, s.status) for s in log.servers[0].sensors] == [
        ("PSU1 Inlet", "temperature", 35, "unknown"),
        ("Board Inlet", "inlet", 24, "ok"),
        ("GPU1 Temp", "temperature", 66, "ok"),
        ("Fan 3", "fan", 300, "fail"),
    ]
    assert (log.gpus[0].index, log.gpus[0].peaks) == (0, {"temp_c": 66})


@pytest.mark.parametrize(
    "text",
    [
        "Inlet Temp | 24 degrees C | ok\nFan3 | 300 RPM | cr\n12V | 12.10 Volts | ok\n",
        "Inlet Temp | 04h | ok | 7.1 | 24 degrees C\nFan3 | 30h | lcr | 7.1 | 300 RPM\n"
        "12V | 6Ah | ok | 7.1 | 12.10 Volts\n",
        "Inlet Temp,24,degrees C,ok\nFan3,300,RPM,cr\n12V,12.10,Volts,ok\n",
        "".join(
            f"{row} | na | 600.000 | na | na | na | na\n"
            for row in (
                "Inlet Temp | 24.000 | degrees C | ok",
                "Fan3 | 300.000 | RPM | cr",
                "12V | 12.100 | Volts | ok",
            )
        ),
    ],
    ids=["sdr", "elist", "csv", "sensor"],
)
def test_ipmitool(reads, text):
    sensors = reads(text).servers[0].sensors
    assert [(s.kind, s.value, s.status) for s in sensors] == [
        ("inlet", 24, "ok"),
        ("fan", 300, "fail"),
        ("voltage", 12.1, "ok"),
    ]


@pytest.mark.parametrize(
    ("stamp", "time_s"),
    [
        ("[  812.402113] ", 812.402113),
        ("[Thu Jan  1 00:00:05 2026] ", START_S + 5),
        ("2026-01-01T02:00:05+0200 n1 kernel: ", START_S + 5),
        ("", None),
    ],
)
def test_xid_lines(tmp_path, stamp, time_s):
    lines = (
        "NVRM: Xid (PCI:0000:3b:00): 48, pid=71, name=python, An uncorrectable double bit error",
        "NVRM: Xid (0000:3b:00): 63, Row Remapper",
    )
    (gpu,) = read(tmp_path, "".join(f"{stamp}{line}\n" for line in lines), QUERY).gpus
    assert [(xid.code, xid.time_s) for xid in gpu.xids] == [(48, time_s), (63, time_s)]
    assert gpu.name == "Tesla V100-SXM2-32GB"


def test_links_topology_and_collectives_join(reads):
    listed = "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-a)\n"
    speeds = listed + "\t Link 0: 26.562 GB/s\n\t Link 1: <inactive>\n"
    errors = listed + "\t Link 0: Replay Errors: 2\n\t Link 0: CRC Errors: 5\n"
    topo = "\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\x1b[0m\nGPU0\t X \tNV18\tPIX\t0-47\nGPU1\tNV18\t X \tSYS\t0-47\n"
    log = reads(speeds, errors, topo, NCCL)
    assert [gpu.nvlinks for gpu in log.gpus] == [{0: NvLink(26.562, 7), 1: NvLink(0)}, {}]
    assert log.servers[0].topology == {0: {1: "NV18"}, 1: {0: "NV18"}}
    assert log.servers[0].collectives == [
        Collective(ranks=2, servers=1, gpu_name="NVIDIA H100 80GB HBM3", largest_bytes=2**30, bus_gb_s=336.6, wrong=0)
    ]


def test_a_collective_without_results_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no result"):
        read(tmp_path, NCCL.partition("           8")[0])


def test_the_local_gpus_are_read_though_one_is_lost(driver):
    driver({}, {"lost": True}, {})
    gpus = {gpu.index: gpu for gpu in read_local(0.1).gpus}
    assert [last(gpus[index], "power_w", "lost") for index in range(3)] == [[250, None], [None, 1], [250, None]]


def test_a_log_pasted_with_non_breaking_spaces_loses_nothing(tmp_path):
    xid = "Jan 10 10:00:00 n1 kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.\n"
    (fallen,), cards = (read(tmp_path, text.replace(" ", "\xa0")).gpus for text in (xid, DMON))
    assert ([each.code for each in fallen.xids], [gpu.peaks["temp_c"] for gpu in cards]) == ([79], [62, 33])

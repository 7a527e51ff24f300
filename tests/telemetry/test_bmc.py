import json
import os
import shutil
import subprocess

import pytest
from msgspec.structs import replace
from redfish_mock import CHASSIS, PASSWORD, USER, RedfishMock, collection, newer_server, older_server, to

from wattline.core.errors import UserError
from wattline.telemetry.bmc.access import Access, BmcError, find_access
from wattline.telemetry.bmc.client import Redfish
from wattline.telemetry.bmc.reader import Bmc

IPMITOOL = """#!/bin/sh
[ "$1" = dcmi ] && echo "    Instantaneous power reading:   4100 Watts" && exit
echo "Inlet Temp       | 04h | ok  |  7.1 | 21 degrees C"
echo "Temp             | 0Eh | ok  |  3.1 | 55 degrees C"
echo "Temp             | 0Fh | ok  |  3.2 | 57 degrees C"
echo "Fan1             | 30h | cr  |  7.1 | 0 RPM"
"""


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path):
    """The folder on PATH, so that no real ipmitool is reached."""
    openssl = shutil.which("openssl")
    (folder := tmp_path / "bin").mkdir()
    if openssl:
        (folder / "openssl").symlink_to(openssl)
    monkeypatch.setenv("PATH", str(folder))
    for name in [name for name in os.environ if name.startswith("WATTLINE_BMC_")]:
        monkeypatch.delenv(name)
    return folder


def install_ipmitool(folder, script=IPMITOOL):
    (folder / "ipmitool").write_text(script)
    (folder / "ipmitool").chmod(0o755)


@pytest.mark.parametrize(("server", "unit", "speed"), [(older_server, "RPM", 9200), (newer_server, "%", 45)])
def test_either_schema_gives_power_inlet_and_fans(server, unit, speed):
    with RedfishMock(server()) as mock:
        bmc = Bmc(mock.access)
        reading = bmc.read()
        mock.requests.clear()
        assert bmc.read() == reading
    assert (reading.source, reading.server_power_w, reading.inlet_c) == ("redfish", 5200, 23)
    assert reading.fan_mean(unit) == speed
    assert ("GET", CHASSIS) not in mock.requests  # the tree is explored once


def test_a_gpu_that_is_its_own_chassis_is_not_taken_for_the_server():
    board = "/redfish/v1/Chassis/HGX_GPU_1"
    resources = older_server() | {
        "/redfish/v1/Chassis": collection(board, CHASSIS),
        board: {"EnvironmentMetrics": to(f"{board}/EnvironmentMetrics"), "Sensors": to(f"{board}/Gone")},
        f"{board}/EnvironmentMetrics": {"Name": "Chassis Environment Metrics", "PowerWatts": {"Reading": 600}},
    }
    with RedfishMock(resources) as mock:
        assert Bmc(mock.access).read().server_power_w == 5200
        assert Bmc(replace(mock.access, chassis="HGX_GPU_1")).read().server_power_w == 600
        with pytest.raises(BmcError, match="has HGX_GPU_1, 1"):
            Bmc(replace(mock.access, chassis="2")).read()


@pytest.mark.parametrize(
    "hidden", [(), ("Thermal", "Power"), ("Thermal", "Power", "ThermalSubsystem", "EnvironmentMetrics")]
)
def test_the_dmtf_mockup_is_read_through_each_of_its_schemas(shared, hidden):
    tree = shared / "telemetry/redfish/dmtf"
    resources = {f"/redfish/v1/{p.parent.relative_to(tree)}": json.loads(p.read_text()) for p in tree.rglob("*.json")}
    for name in hidden:
        del resources["/redfish/v1/Chassis/1U"][name]
    with RedfishMock(resources | {"/redfish/v1": {}}) as mock:
        reading = Bmc(mock.access).read()
    assert reading.server_power_w == (374 if hidden else 344)
    assert reading.inlet_c == (24.8 if hidden else 25)
    assert reading.fan_mean("RPM") or reading.fan_mean("%")


def test_a_patch_carries_the_etag_and_a_refusal_says_why():
    with RedfishMock(on_patch=lambda _, changes: "Id" in changes and 400) as mock, Redfish(mock.access) as client:
        client.patch(CHASSIS, {"AssetTag": "a"})
        assert client.get(CHASSIS)["AssetTag"] == "a"
        with pytest.raises(BmcError, match="status 400: 'Bad Request'"):
            client.patch(CHASSIS, {"Id": "b"})


def test_links_and_redirects_stay_on_the_bmc():
    with RedfishMock() as other, RedfishMock() as mock, Redfish(mock.access) as client:
        mock.resources |= {"/moved": other.url + CHASSIS, "/circle": "/circle"}
        assert client.get("/moved") == client.get(other.url + CHASSIS) == mock.resources[CHASSIS]
        with pytest.raises(BmcError, match="status 308"):
            client.get("/circle")
    assert not other.requests


@pytest.mark.parametrize(
    ("body", "said"),
    [(b"<html>", "not a Redfish"), (b"[" * 10**5, "not a Redfish"), (b" " * 5 * 2**20, "4 MiB")],
    ids=["html", "nested", "large"],
)
def test_a_bad_answer_is_refused(body, said):
    with RedfishMock({"/redfish/v1": body}) as mock, pytest.raises(BmcError, match=said):
        Bmc(mock.access).read()


def test_a_wrong_password_is_tried_once_and_never_shown():
    with RedfishMock() as mock:
        access = replace(mock.access, password="hunter2")
        bmc = Bmc(access)
        for _ in range(3):
            with pytest.raises(BmcError, match="WATTLINE_BMC_PASSWORD") as raised:
                bmc.read()
    assert len(mock.requests) == 1
    assert "hunter2" not in f"{raised.value} {access!r} {access}"


def test_tls_is_verified_unless_told_otherwise(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    pem, key = tmp_path / "bmc.pem", tmp_path / "bmc.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bmc -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", key], check=True)
    key.write_text(key.read_text() + pem.read_text())
    with RedfishMock(certificate=key) as mock:
        with pytest.raises(BmcError, match="not trusted"):
            Bmc(mock.access).read()
        assert not mock.requests
        assert Bmc(replace(mock.access, ca=pem)).read().inlet_c == 23
        assert Bmc(replace(mock.access, insecure=True)).read().inlet_c == 23
        with pytest.raises(UserError, match="PEM"):
            Bmc(replace(mock.access, ca=tmp_path / "none"))


def test_ipmitool_stands_in_while_redfish_is_down(programs, caplog):
    with RedfishMock() as mock:
        bmc, mock.status = Bmc(mock.access), 503
        with pytest.raises(BmcError, match="503"):
            bmc.read()
        install_ipmitool(programs)
        reading = bmc.read()
        assert bmc.read() == reading
        assert ["503" in message for message in caplog.messages if "stands in" in message] == [True]
        mock.status = None
        assert bmc.read().source == "redfish"
    assert (reading.source, reading.server_power_w, reading.inlet_c) == ("ipmitool", 4100, 21)
    assert {s.name: s.value for s in reading.sensors if s.kind == "temperature"} == {"Temp": 55, "Temp #2": 57}
    assert [s.status for s in reading.sensors if s.kind == "fan"] == ["fail"]


def test_ipmitool_that_is_missing_or_shut_out_says_so(programs):
    with pytest.raises(BmcError, match="not installed"):
        Bmc(Access()).read()
    install_ipmitool(programs, "#!/bin/sh\necho 'Could not open device' >&2; exit 1")
    with pytest.raises(BmcError, match="Could not open device"):
        Bmc(Access()).read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_credentials_come_from_a_file_or_the_environment(tmp_path, monkeypatch, encoding):
    assert find_access() is None
    monkeypatch.setenv("NODE_NAME", "node7.cluster")
    monkeypatch.setenv("WATTLINE_BMC_USER", USER)
    path = tmp_path / "bmc.env"
    text = f"# rack 4\r\nWATTLINE_BMC_URL = https://{{node}}-bmc.example/redfish/v1\r\nexport password='{PASSWORD}'\r\n"
    path.write_bytes(text.encode(encoding))
    assert find_access(path) == Access(url="https://node7-bmc.example", user=USER, password=PASSWORD)
    assert find_access("https://bmc.example") == Access(url="https://bmc.example", user=USER)
    assert find_access("ipmi") == Access()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("https://root:hunter2@bmc.example", "no credentials"),
        ("root:hunter2@bmc.example", "no credentials"),
        ("http://bmc.example", "in the clear"),
        ("ftp://bmc.example", "not like"),
        ("https://bmc.example:port", "not like"),
        ("bmc.example", "takes a URL"),
        ("bmc.env", "line 1"),
    ],
)
def test_bad_settings_are_refused_without_their_secrets(tmp_path, monkeypatch, given, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bmc.env").write_text("hunter2\n")
    with pytest.raises(UserError, match=said) as raised:
        find_access(given)
    assert "hunter2" not in str(raised.value)

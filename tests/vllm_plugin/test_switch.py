"""What needs no vLLM."""

import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from wattline import vllm_plugin
from wattline.vllm_plugin.entry import register

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("setting", ["", "0"])
def test_installed_and_not_asked_for_it_loads_nothing(setting, monkeypatch):
    monkeypatch.setenv("WATTLINE_KERNELS", setting)
    entry = PROJECT["entry-points"]["vllm.general_plugins"]["wattline"]
    code = f"import pkgutil, sys; pkgutil.resolve_name({entry!r})(); print({{'torch', 'vllm'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_an_unchecked_release_keeps_its_kernels_and_says_why(monkeypatch, caplog):
    monkeypatch.setenv("WATTLINE_KERNELS", "1")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.3.6")
    monkeypatch.setattr(vllm_plugin.log, "handlers", [caplog.handler])
    register()
    assert "keeps vLLM's kernel" in caplog.text
    assert "not 0.3.6" in caplog.text


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("WATTLINE_KERNELS", "fp8")
    with pytest.raises(ValueError, match="must be 1, 0 or deterministic"):
        register()

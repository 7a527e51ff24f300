"""What vLLM calls in each of its processes."""

import importlib.metadata

from wattline.core.plugin import DETERMINISTIC, PLUGIN_RELEASES, SWITCH, setting
from wattline.vllm_plugin import log


def register() -> None:
    """Unless the switch is on, nothing is imported and nothing changes."""
    if setting() in ("", "0", "false"):
        return
    if setting() not in ("1", "true", DETERMINISTIC):
        raise ValueError(f"{SWITCH} must be 1, 0 or {DETERMINISTIC}, not {setting()!r}")
    version = importlib.metadata.version("vllm")
    if ".".join(version.split(".")[:2]) not in PLUGIN_RELEASES:
        checked = f"{PLUGIN_RELEASES[0]} to {PLUGIN_RELEASES[-1]}"
        log.warning("Every layer keeps vLLM's kernel: Wattline's plug-in knows vLLM %s, not %s.", checked, version)
        return
    from wattline.vllm_plugin.install import install

    install()

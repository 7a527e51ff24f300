"""What the vLLM plug-in and the plans that count on it agree on. vLLM imports this in each of its processes."""

import os

SWITCH, DETERMINISTIC = "WATTLINE_KERNELS", "deterministic"
PLUGIN_RELEASES = [f"0.{minor}" for minor in range(26, 37)]


def setting() -> str:
    return os.environ.get(SWITCH, "").strip().lower()

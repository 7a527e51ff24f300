"""What the vLLM plug-in and the plans that count on it agree on. vLLM imports this in each of its processes."""

SWITCH = "WATTLINE_KERNELS"
PLUGIN_RELEASES = [f"0.{minor}" for minor in range(26, 37)]

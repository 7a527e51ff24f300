"""Wattline's quantized GEMMs inside vLLM. See docs/vllm-plugin.md."""

import logging

log = logging.getLogger("vllm.wattline")  # vLLM shows only its own loggers

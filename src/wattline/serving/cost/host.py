"""What an engine's own processes take of the CPU's time."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from msgspec import Struct

from wattline.serving.configuration import Configuration
from wattline.workload.model import Model
from wattline.workload.ops import Op, Size

# Launches behind one operator outside a CUDA graph, as vLLM's profiles and timers show them; any other takes one.
_LAUNCHES = {"experts": 6, "prefill": 3, "latent": 6, "linear": 14}
_SHARED_EXPERTS = 18  # more for a layer that has them: they run uncompiled, inside the routed experts' operator
_EXCHANGE = 3  # between data-parallel ranks: the routes, the tokens and the results
_ATTENTION = ("prefill", "latent", "linear")  # that piecewise graphs leave out, as their shapes vary
_GRAPH_NODE = 0.04  # of a launch, what a kernel costs the host when it is replayed in a graph


class HostCosts(Struct, frozen=True, kw_only=True):
    step_ms: float  # scheduling a step, preparing its inputs and handling its outputs
    sequence_us: float  # more for each sequence in the step
    launch_us: float  # launching a kernel or a graph
    kernel_us: float  # from one kernel to the next on the GPU, beyond what each takes when timed alone
    intake_ms: float  # reading a request in the API server, which takes one at a time
    tokenize_us: float  # for each token of a prompt
    request_ms: float  # the rest of a request's way in and of a token's way out
    stream_us: float  # sending a token to its client, from that same server

    def step_time_ms(self, sequences: Size, launches: Size) -> Size:
        return self.step_ms + (self.sequence_us * sequences + self.launch_us * launches) / 1e3


class Launches(NamedTuple):
    """What the host launches for one step, by how much of it is in CUDA graphs."""

    full: float  # one graph, as for decoding
    piecewise: float  # a graph from each attention to the next
    eager: float

    @classmethod
    def of(cls, prefill: Iterable[Op], model: Model, config: Configuration) -> Self:
        """From the operators of a prefill step."""
        kinds = [(op.kernel.partition("_")[0], float(op.count)) for op in prefill]
        exchanges = _EXCHANGE * model.experts.layers if model.experts and config.dp > 1 else 0
        collectives = model.blocks * (config.tp > 1) + exchanges
        shared = _SHARED_EXPERTS * model.experts.layers if model.experts and model.experts.shared_ffn else 0
        eager = collectives + shared + sum(count * _LAUNCHES.get(kind, 1) for kind, count in kinds)
        attention = sum(count * _LAUNCHES[kind] for kind, count in kinds if kind in _ATTENTION)
        full = _GRAPH_NODE * (collectives + sum(count for _, count in kinds))
        return cls(full, full + attention + model.layers, eager)

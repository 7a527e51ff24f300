"""One forward step of a model in an engine: its operators, timed and powered together by the card's model."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from wattline.physics.card import Card
from wattline.physics.demand import Demand
from wattline.physics.run import OperatingChoice, Outcome, settle, stacked
from wattline.serving.configuration import NODE_GPUS, Configuration, domain_gpus
from wattline.serving.cost.collectives import AllReduceFit, AllToAllFit, Fabric
from wattline.serving.cost.host import HostCosts, Launches
from wattline.serving.cost.kernels import KernelFit, kernel_demand, with_own_gemms
from wattline.serving.cost.plugin import taken_kernels
from wattline.serving.engines import is_amd, policy_of, routes_in_fp32
from wattline.workload.model import Model
from wattline.workload.ops import ELEMENT_BYTES, Attention, Elementwise, Kernel, Op, Size
from wattline.workload.steps import attention_ops, elementwise_ops, gemm, matmul_ops, sampling_ops

Floats: TypeAlias = NDArray[np.float64]
Part = Literal["gemms", "attention", "elementwise", "collectives"]
# Up to so many, NVIDIA's GPUs run shared experts on a second stream, where the routed ones hide their start-up.
_SECOND_STREAM_TOKENS = 256
# Between servers, tokens are dispatched to their experts' GPUs alone. In a rack, TensorRT-LLM leaves room for every
# GPU's rows all the same, and in NVIDIA's timings the cost of that grows up to so many GPUs.
_SORTED_GPUS = 16


class EngineCosts(Struct, frozen=True):
    """All that is fitted of one engine on one architecture."""

    kernels: Mapping[Kernel, KernelFit]
    all_reduce: AllReduceFit
    all_to_all: AllToAllFit
    network: AllToAllFit
    host: HostCosts
    expert_skew: float  # see `ExpertRouter.skew`
    plugin: Mapping[Kernel, KernelFit]  # Wattline's, for those of vLLM's that it can replace


class Sequences(NamedTuple):
    """So many sequences that each have `queries` new tokens, of `keys` in all."""

    number: Size = 0.0
    queries: Size = 1.0
    keys: Size = 1.0


class StepBatch(NamedTuple):
    """What a step holds, on the busiest data-parallel rank. Sizes are arrays to time many steps at once."""

    tokens: Size  # that pass through the layers
    outputs: Size  # of those, that are sampled from
    decode: Sequences = Sequences()
    prefill: Sequences = Sequences()
    routed_tokens: Size | None = None  # of all ranks together; none: each has as many as this one


class ForwardStep(Struct, frozen=True):
    """A model's step on one of a replica's GPUs."""

    model: Model
    card: Card
    config: Configuration
    costs: EngineCosts

    def run(self, batch: StepBatch, wait_ms: Size = 0.0) -> Outcome:
        """The step, repeated with this wait until the clock settles."""
        demands = [each for part in self.demands(batch).values() for each in part]
        return settle(self.card, stacked(demands), OperatingChoice(power_limit_w=self.config.power_limit_w), wait_ms)

    def parts(self, batch: StepBatch) -> dict[Part, Outcome]:
        """Each part as if it ran alone."""
        choice = OperatingChoice(power_limit_w=self.config.power_limit_w)
        return {name: settle(self.card, stacked(part), choice) for name, part in self.demands(batch).items()}

    def demands(self, batch: StepBatch) -> dict[Part, list[Demand]]:
        (parts, fits), gap_us = self.operators(batch), self.costs.host.kernel_us
        if not policy_of(self.config.engine, self.config.engine_version).dependent_launch:
            gap_us = max(gap_us, 0.0)

        def demand(op: Op) -> Demand:
            asked = kernel_demand(self.card, op, fits[op.kernel], gap_us)
            if isinstance(op, Elementwise) and op.fused:
                return asked._replace(fixed_s=0.0 * asked.fixed_s)
            if isinstance(op, Attention) or not op.shared_expert or is_amd(self.card):
                return asked
            return asked._replace(fixed_s=asked.fixed_s * np.greater(batch.tokens, _SECOND_STREAM_TOKENS))

        found = {name: [demand(op) for op in ops] for name, ops in parts.items()}
        waiting_s = self._collectives_s(batch)
        waiting_j = self.card.energy.busy_w * waiting_s  # the SMs spin on their peers' flags
        return found | {"collectives": [Demand(waiting_s, 0.0, 0.0, 0.0, 0.0, waiting_j, 0.0)]}

    def launches(self) -> Launches:
        parts, _ = self.operators(StepBatch(1.0, 1.0, prefill=Sequences(1.0)))
        return Launches.of((op for ops in parts.values() for op in ops), self.model, self.config)

    def operators(self, batch: StepBatch) -> tuple[dict[Part, list[Op]], Mapping[Kernel, KernelFit]]:
        """With the kernels that run them."""
        model, card, config, fits = self.model, self.card, self.config, self.costs.kernels
        weights, tp, skew = config.weights, config.tp, self.costs.expert_skew
        dispatched = config.dp > 1 and config.stage_gpus > (
            domain_gpus(card) if config.engine == "trtllm" else NODE_GPUS
        )
        gemms = matmul_ops(
            *(model, batch.tokens, batch.outputs),
            weights=weights,
            tp=tp,
            ep=config.ep,
            dp=config.dp,
            routed_tokens=batch.routed_tokens,
            native=card.units,
            skew=skew,
            sorted_gpus=1 if dispatched else _SORTED_GPUS,
            fp32_router=routes_in_fp32(model, card, config),
        )
        if own := config.engine == "wattline" and weights in card.own_kernels:
            gemms, fits = with_own_gemms(card, weights, gemms, fits)
        if config.plugin:
            fits = {**fits, **taken_kernels(self.costs.plugin, model, config)}
        attention = [
            op
            for sequences, packed in ((batch.decode, True), (batch.prefill, False))
            if np.any(sequences.number)
            for op in attention_ops(model, *sequences, packed=packed, kv=config.kv, tp=tp)
        ]
        # Our own kernels quantize their input themselves.
        between = elementwise_ops(model, batch.tokens, () if own else gemms, tp=tp, fused=config.plugin)
        return {
            "gemms": [*gemms],
            "attention": attention,
            "elementwise": [*between, *sampling_ops(model, batch.outputs)],
        }, fits

    def _collectives_s(self, batch: StepBatch) -> Size:
        """Two all-reduces a layer, the gathering of the logits, and the hand-overs between pipeline stages.

        With data-parallel attention, tokens travel to their experts and back in place of the second all-reduce.
        """
        model, config, card, costs = self.model, self.config, self.card, self.costs
        links = card.peer_link, domain_gpus(card), config.network_gbit_s / 8
        fabric, tp = Fabric(*links, costs.all_reduce, costs.all_to_all, costs.network), config.tp
        hidden_bytes, blocks = 2.0 * model.hidden * batch.tokens, model.blocks + 1
        time_us = (config.pp - 1) * fabric.hand_over_us(tp, hidden_bytes)
        if config.dp > 1 and (experts := model.experts):
            # They are sent in the type that the experts multiply in, and come back in 16 bits.
            scheme = next(each.scheme for part, each in model.stored_matrices(config.weights) if part.role == "expert")
            sent = ELEMENT_BYTES[gemm(1, 1, 1, scheme, card.units, routed=True).dtype]
            token_bytes = (sent + 2.0) * (experts.latent or model.hidden) * batch.tokens / tp
            copies = experts.active * config.stage_gpus / config.ep
            time_us = time_us + experts.layers * fabric.exchange_us(config.stage_gpus, copies, token_bytes)
            blocks -= experts.layers
        if tp > 1:
            time_us = time_us + blocks * fabric.all_reduce_us(tp, hidden_bytes)
            time_us = time_us + fabric.all_reduce_us(tp, model.vocab * batch.outputs)  # half of one
            sums = model.layers * model.qk_norm_spans_heads
            time_us = time_us + sums * fabric.all_reduce_us(tp, 8.0 * batch.tokens)
        return time_us * 1e-6

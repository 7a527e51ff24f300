"""vLLM's passes over its compiled graph, and ours. Only a process that compiles imports this."""

from typing import Any

from vllm.compilation.passes.pass_manager import PostGradPassManager

from wattline.vllm_plugin.fusion import FuseInputs


class PassManager(PostGradPassManager):  # type: ignore[misc]
    def configure(self, config: Any) -> None:
        """Ours comes last, so that a norm goes into an all-reduce where vLLM can do that."""
        super().configure(config)
        self.add(FuseInputs())

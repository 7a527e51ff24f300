"""A quantized linear layer, and the layers that it can replace."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from wattline.core.errors import UserError
from wattline.kernels.dispatch import matmul
from wattline.kernels.packing import Packed, pack, unpack
from wattline.kernels.records import Activations, QuantizedWeight
from wattline.kernels.rounding import quantize_weight
from wattline.kernels.schemes import SCHEMES


class QuantLinear(nn.Module):
    """Stands in for a frozen `nn.Linear`: gradients pass through it to its input, and it has no parameters."""

    blocks: Tensor
    channels: Tensor
    bias: Tensor | None
    _like: Tensor

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        activations: Activations | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """From weights that are already quantized. `dtype` is only what `.weight` reports; results follow the input."""
        super().__init__()
        packed = pack(weight)
        if bias is not None and bias.shape != (packed.n,):
            raise UserError(f"the bias must have shape [{packed.n}], not {list(bias.shape)}")
        if weight.scheme == "w4a16" and activations is not None:
            raise UserError("w4a16 leaves activations in 16 bits; to quantize them use w8a8 or fp8")
        if weight.scheme == "fp8" and activations is not None and not activations.symmetric:
            raise UserError("fp8 is symmetric; for zero points use w8a8")
        if weight.scheme == "fp8" and weight.group_size and activations not in (None, Activations()):
            raise UserError("block FP8 scales each group of a token's values as it comes, and takes no `activations`")
        self.scheme, self.out_features, self.in_features, self.group_size, self.symmetric = packed[:5]
        self.activations = activations or Activations()
        self.register_buffer("blocks", packed.blocks)
        self.register_buffer("channels", packed.channels)
        self.register_buffer("bias", None if bias is None else bias.detach().to(packed.blocks.device, copy=True))
        self.register_buffer("_like", weight.scales.new_empty(0, dtype=dtype), persistent=False)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        scheme: str = "w8a8",
        *,
        symmetric: bool | None = None,
        per: Literal["channel", "tensor", "block"] = "channel",
        group_size: int = 128,
        activations: Activations | None = None,
    ) -> Self:
        """Round an `nn.Linear`, or GPT-2's `Conv1D`, to the nearest values. The original is left as it is."""
        weight = linear_weight(linear)
        if weight is None:
            raise UserError(f"{type(linear).__name__} is not a linear layer; for a whole model use quantize(model)")
        rounded = quantize_weight(weight, scheme, symmetric=symmetric, per=per, group_size=group_size)
        return cls(rounded, getattr(linear, "bias", None), activations, weight.dtype).train(linear.training)

    @property
    def packed(self) -> Packed:
        sizes = self.out_features, self.in_features, self.group_size
        return Packed(self.scheme, *sizes, self.symmetric, self.blocks, self.channels)

    def quantized_weight(self) -> QuantizedWeight:
        return unpack(self.packed)

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, made at each use, for code that reads a layer's weight."""
        return self.quantized_weight().dequantize().to(self._like.dtype)

    def forward(self, x: Tensor, chained: bool = False) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features or not x.is_floating_point():
            raise UserError(f"this layer takes floats [..., {self.in_features}], not {x.dtype} {list(x.shape)}")
        out = matmul(x.reshape(-1, self.in_features), self.packed, self.activations, self.bias, chained)
        return out.view(*x.shape[:-1], self.out_features)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """With a `weight` of one byte. A loader that builds a float layer then fails, and does not make one up."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.blocks.new_zeros(1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}blocks" in state_dict:
            state_dict.pop(f"{prefix}weight", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def get_extra_state(self) -> Tensor:
        """What a state dict needs beside the buffers. It is a tensor, as safetensors stores nothing else."""
        spec = self.activations
        settings = [self.symmetric, spec.symmetric, spec.per == "tensor", spec.scale or 0, spec.zero]
        settings += [self.out_features, self.in_features]
        return torch.tensor([SCHEMES.index(self.scheme), self.group_size, *settings], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        scheme, group_size, symmetric, x_symmetric, per_tensor, scale, zero, *sizes = state.tolist()
        own = [self.out_features, self.in_features]
        if sizes and sizes != own:  # the buffers are padded, so PyTorch's own check of their shapes can pass
            raise UserError(f"the state is of a layer with weights {[int(size) for size in sizes]}, not {own}")
        self.scheme, self.group_size, self.symmetric = SCHEMES[int(scheme)], int(group_size), bool(symmetric)
        self.activations = Activations(bool(x_symmetric), "tensor" if per_tensor else "token", scale or None, int(zero))

    def extra_repr(self) -> str:
        detail = f"group_size={self.group_size}" if self.group_size else str(self.activations)
        return f"{self.in_features}, {self.out_features}, {self.scheme}, bias={self.bias is not None}, {detail}"


def linear_weight(module: nn.Module) -> Tensor | None:
    """The weight `[n, k]` of a plain linear layer. None for any other module, and for a subclass that computes more."""
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # transformers' own, stored transposed
        return module.get_parameter("weight").T
    return module.weight if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward else None


def linear_layers(model: nn.Module, skip: Iterable[str] = ("lm_head",)) -> dict[str, nn.Module]:
    """The layers that can be quantized, by name. `skip` has names or globs of layers, or of modules that hold them."""
    patterns = [f"*.{name}.*" for name in ([skip] if isinstance(skip, str) else skip)]
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name
        and linear_weight(module) is not None
        and not any(fnmatchcase(f".{name}.", pattern) for pattern in patterns)
        # MultiheadAttention reads its projection's weight and never calls the layer.
        and not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention)
    }

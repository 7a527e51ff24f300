"""Quantized layers for any PyTorch model."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from wattline.core.errors import UserError
from wattline.kernels.dispatch import matmul
from wattline.kernels.packing import Packed, pack, unpack
from wattline.kernels.records import Activations, QuantizedWeight
from wattline.kernels.rounding import quantize_weight
from wattline.kernels.schemes import SCHEMES, parse_scheme

Model = TypeVar("Model", bound=nn.Module)


class QuantLinear(nn.Module):
    """Stands in for `nn.Linear` at inference: no gradient flows through it."""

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
        per: Literal["channel", "tensor"] = "channel",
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

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features or not x.is_floating_point():
            raise UserError(f"this layer takes floats [..., {self.in_features}], not {x.dtype} {list(x.shape)}")
        out = matmul(x.detach().reshape(-1, self.in_features), self.packed, self.activations, self.bias)
        return out.view(*x.shape[:-1], self.out_features)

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
    patterns = [f"*.{name}.*" for name in _listed(skip)]
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name
        and linear_weight(module) is not None
        and not any(fnmatchcase(f".{name}.", pattern) for pattern in patterns)
        # MultiheadAttention reads its projection's weight and never calls the layer.
        and not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention)
    }


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def quantize(model: Model, scheme: str = "w8a8", *, skip: Iterable[str] = ("lm_head",), **options: Any) -> Model:
    """Replace a model's linear layers in place, and return it. `options` are those of `QuantLinear.from_linear`."""
    parse_scheme(scheme)
    skip = _listed(skip)
    layers = linear_layers(model, skip)
    if not layers:
        raise UserError("the model holds no linear layer left to quantize; for one layer use QuantLinear.from_linear")
    for name in layers:  # before any change, so that a refusal leaves the model whole
        _check_layer(name, layers[name])
    for pattern in skip:
        if pattern != "lm_head" and len(linear_layers(model, pattern)) == len(linear_layers(model, ())):
            warnings.warn(f"{pattern!r} in `skip` matches no linear layer", stacklevel=2)
    if hooked := [name for name, layer in layers.items() if _has_hooks(layer)]:
        warnings.warn(f"the hooks on layers such as {hooked[0]} are dropped; add them after quantize()", stacklevel=2)
    names_of: dict[nn.Module, list[str]] = {}
    for name in list(layers):
        names_of.setdefault(layers.pop(name), []).append(name)
    while names_of:  # each original is freed before the next is rounded
        layer, names = names_of.popitem()
        replacement = QuantLinear.from_linear(layer, scheme, **options)
        for name in names:
            model.set_submodule(name, replacement)
    _leave_fused_paths(model)
    return model


def _check_layer(name: str, layer: nn.Module) -> None:
    for part in layer.parameters():
        if isinstance(part, nn.UninitializedParameter) or part.is_meta or not part.numel() or not part.isfinite().all():
            raise UserError(f"{name} is not loaded, or holds NaN or infinity; mend it, or name it in `skip`")


def _has_hooks(layer: nn.Module) -> bool:
    """PyTorch's, or a `forward` that was set on the layer itself, as accelerate does."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def _leave_fused_paths(model: nn.Module) -> None:
    """PyTorch's fused encoder would read `.weight` and run in floats."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False

"""The quantization schemes."""

from typing import Literal

from wattline.core.errors import UserError

Scheme = Literal["w8a8", "fp8", "w4a16"]
Operands = Scheme | Literal["fp8_block", "w16a16"]  # as the Hopper kernel tells them apart; the last is not quantized
SCHEMES: tuple[Scheme, ...] = ("w8a8", "fp8", "w4a16")
FP8_BLOCK = 128  # in block FP8, so many inputs of as many channels share a scale, and so many of a token's values


def parse_scheme(name: str) -> Scheme:
    if name not in SCHEMES:
        raise UserError(f"there is no scheme {name!r}; choose one of {', '.join(SCHEMES)}")
    return name


def check_group_size(group_size: int | None) -> int:
    if not isinstance(group_size, int) or group_size <= 0 or group_size % 32:
        raise UserError(f"w4a16 takes groups of a multiple of 32 weights, such as 32, 64 or 128, not {group_size}")
    return group_size

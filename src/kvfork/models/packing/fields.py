"""A `Format`'s fields as tensors, each [..., output, number]. Any device will do.

Floats have their own dtype, and everything else is uint8.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.models.formats import FLOAT_BITS, Field, Format

Fields = dict[str, Tensor]
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# What a grid's values are divided by, beside multipliers that are odd numbers.
GRID_UNITS = {"IQ2_XXS": 8, "IQ2_XS": 8, "IQ2_S": 8, "IQ3_XXS": 4, "IQ3_S": 1}


def dtype_of(field: Field) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, field.kind if field.kind in FLOAT_BITS else "uint8")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pack_bits(numbers: Tensor, bits: int) -> Tensor:
    """Of uint8, along the last axis."""
    if (count := 8 // bits) == 1:
        return numbers
    if spare := -numbers.shape[-1] % count:
        numbers = functional.pad(numbers, (0, spare))
    packed = numbers[..., ::count].clone()
    for nth in range(1, count):
        packed |= numbers[..., nth::count] << nth * bits
    return packed


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    if bits >= 8:
        return packed
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(parts, -1).flatten(-2)


def packed_fields(form: Format, **numbers: Tensor) -> Fields:
    """From a number in each element. Codes come with their high bits."""
    if form.high:
        codes, bits = numbers["codes"], form.codes.bits
        numbers |= {"codes": (codes & (1 << bits) - 1).byte(), "high": (codes >> bits).byte()}
    return {
        name: pack_bits(numbers[name], min(8, field.bits)) for name, field in form.fields.items()
    }


def joined(fields: Fields) -> Tensor:
    """As a `Piece` has them: a row's fields end to end, in uint8."""
    return torch.cat([_viewed(one, torch.uint8) for one in fields.values()], -1)


def split(rows: Tensor, form: Format, inputs: int) -> Fields:
    """The opposite."""
    parts = rows.split([field.bytes(inputs) for field in form.fields.values()], -1)
    return {
        name: _viewed(part, dtype_of(field))
        for (name, field), part in zip(form.fields.items(), parts, strict=True)
    }


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)  # Aligned, too.
    return flat.view(dtype).view(*tensor.shape[:-1], -1)


def table_of(form: Format) -> Tensor | None:
    """What the codes stand for, if they are looked up: [code, input of its span] in float32."""
    if (kind := form.codes.kind) == "fp4":
        return torch.tensor([*_FP4, *(-one for one in _FP4)])[:, None]
    if kind in ("uint", "fp8"):
        return None
    return gguf_table(kind) / GRID_UNITS.get(kind, 1)


def gguf_table(name: str) -> Tensor:
    """In whole numbers."""
    from gguf import quants  # Slow to import.

    if name == "IQ4_NL":
        return torch.tensor(quants.IQ4_NL.kvalues)[:, None]
    (own := getattr(quants, name)).init_grid()
    return torch.tensor(own.grid).view(own.grid_shape)


def dequantised(
    fields: Mapping[str, Tensor], form: Format, inputs: int, table: Tensor | None
) -> Tensor:
    """In float32, with the inputs in their stored order. `table` is `table_of(form)`."""

    def numbers(name: str) -> Tensor:
        field = form.fields[name]
        return unpack_bits(fields[name], field.bits)[..., : field.count(inputs)]

    def values(name: str) -> Tensor:
        return _values(numbers(name), form.fields[name].kind)

    def spread(outer: str, inner: str = "") -> Tensor:
        found, span = values(outer), form.fields[outer].span
        if own := form.fields.get(inner):
            found = _repeated(found, span // own.span, own.count(inputs)) * values(inner)
            span = own.span
        return _repeated(found, span, inputs)

    codes = numbers("codes")
    if form.high:
        codes = codes.int() | numbers("high").int() << form.codes.bits
    out = _values(codes, form.codes.kind) if table is None else table[codes.int()].flatten(-2)
    if form.signs:
        out *= 1 - 2 * values("signs")
    if form.zero or form.zeros:
        out -= spread("zeros") if form.zeros else form.zero
    out *= spread("scales", "multipliers")
    return out.add_(spread("offsets", "minimums")) if form.offsets else out


def _values(numbers: Tensor, kind: str) -> Tensor:
    match kind:
        case "int8":
            return numbers.view(torch.int8).float()
        case "odd":
            return 2 * numbers.float() + 1
        case "fp8":
            return numbers.view(torch.float8_e4m3fn).float()
        case "power":
            return torch.exp2(numbers.float() - 127)
    return numbers.float()


def _repeated(values: Tensor, times: int, count: int) -> Tensor:
    """A single one is left to broadcast."""
    if values.shape[-1] == 1:
        return values
    return values[..., None].expand(*values.shape, times).flatten(-2)[..., :count]

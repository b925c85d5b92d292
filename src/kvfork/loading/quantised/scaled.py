"""Layouts with a row of codes for each output: FP8, and all of compressed-tensors'.

weight                 FP8 or int8, or
weight_packed          integers in int32s, or two FP4s in each byte, the first below
weight_scale           or weight_scale_inv, which multiplies the codes all the same
weight_zero_point      if it is not symmetric. Beside int32s, it is packed along the outputs
weight_global_scale    divides NVFP4's scales
weight_g_idx           the span of each input, in older files
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvfork.loading.quantised.module import FLOATS, Module, StoredMatrix, rows_of
from kvfork.models.packing.fields import dtype_name, pack_bits
from kvfork.models.packing.gguf_blocks import mxfp4_blocks
from kvfork.models.schemes import Quantisation, Scheme
from kvfork.models.spec import Shape

_POWERS = (torch.uint8, *filter(None, [getattr(torch, "float8_e8m0fnu", None)]))  # 2^(n - 127)
_CODES = {
    ("weight", torch.float8_e4m3fn): ("FP8", "FP8W"),
    ("weight", torch.int8): ("U8", "U4"),
    ("weight_packed", torch.int32): ("U4", "U8"),
    ("weight_packed", torch.uint8): ("NVFP4", "MXFP4"),
}


class ScaledReader:
    def __init__(self, module: Module, quantisation: Quantisation) -> None:
        self._module = module
        self._key = "weight_packed" if "weight_packed" in module.stored else "weight"
        self._scale_key = "weight_scale" + "_inv" * ("weight_scale_inv" in module.stored)
        dtypes = [dtype for key, dtype in _CODES if key == self._key]
        self._dtype = module.checked(self._key, None, *dtypes).dtype
        kinds = _CODES[self._key, self._dtype]
        name = module.stored.get("weight_zero_point")
        self._has_zeros = bool(name and module.tensors[name].float().any())
        self._packs_zeros = bool(name and module.tensors[name].dtype == torch.int32)
        # Of two that fit, one that rounds no activation, or has room for any code, is right anyway.
        schemes = sorted(
            (one for one in quantisation.schemes if one.codes in kinds),
            key=lambda one: (one.zeros != self._has_zeros, one.codes in ("FP8", "U4")),
        )
        self._scheme = module.choose(
            schemes, {self._key: self._of_codes, self._scale_key: self._of_scales}
        )
        self._order = module.order("weight_g_idx", self._scheme)

    def matrix(self) -> StoredMatrix:
        module, scheme = self._module, self._scheme
        own = {"NVFP4": [torch.float8_e4m3fn], "MXFP4": _POWERS}.get(scheme.codes)
        dtype = module.checked(self._scale_key, None, *own or (*FLOATS, *_POWERS)).dtype
        if scheme.codes == "NVFP4":
            module.checked("weight_global_scale", (1,), *FLOATS)
        if scheme.zeros and self._packs_zeros:
            words = -(-module.outputs * scheme.bits // 32), self._of_scales(scheme)[1]
            module.checked("weight_zero_point", words, torch.int32)
        elif scheme.zeros:
            module.checked("weight_zero_point", self._of_scales(scheme), torch.int8)
        elif self._has_zeros:
            name = module.stored["weight_zero_point"]
            raise ValueError(f"{name} is not zero, though its quantization_config is symmetric")
        form = scheme.format(dtype_name(dtype if dtype in FLOATS else torch.bfloat16))
        return StoredMatrix(module.name, form, self._rows, self._order)

    def _of_codes(self, scheme: Scheme) -> Shape:
        bits = 8 if self._key == "weight" else scheme.bits
        return self._module.outputs, -(-self._module.inputs * bits // (8 * self._dtype.itemsize))

    def _of_scales(self, scheme: Scheme) -> Shape:
        return scheme.scales_for(self._module.outputs, self._module.inputs)

    def _rows(self) -> Iterator[Tensor]:
        module, scheme = self._module, self._scheme
        scales, zeros = self._scales(), self._zeros() if scheme.zeros else None
        for own in module.cuts():
            codes = self._codes(module.read(self._key, own).reshape(own.stop - own.start, -1))
            at = torch.arange(own.start, own.stop) // (scheme.height or module.outputs)
            if scheme.codes == "MXFP4":
                yield mxfp4_blocks(codes.unflatten(1, (-1, 16)), scales[at])
            elif scheme.codes == "NVFP4":
                whole = 1 / module.read("weight_global_scale").float().reshape(1, 1)
                whole = module.finite("weight_global_scale", whole).expand(len(codes), 1)
                yield rows_of(codes, 4, self._order, scales=whole, multipliers=scales[at])
            else:
                its_zeros = None if zeros is None else zeros[at]
                yield rows_of(codes, scheme.bits, self._order, scales=scales[at], zeros=its_zeros)

    def _scales(self) -> Tensor:
        key, scheme = self._scale_key, self._scheme
        scales = self._module.finite(key, self._module.read(key)).reshape(self._of_scales(scheme))
        if scheme.codes.endswith("FP4"):
            return scales.view(torch.uint8)
        if scales.dtype in _POWERS:
            return torch.exp2(scales.view(torch.uint8).float() - 127).bfloat16()
        return scales

    def _zeros(self) -> Tensor:
        zeros, shape = self._module.read("weight_zero_point"), self._of_scales(self._scheme)
        if self._packs_zeros:
            zeros = _unpacked(zeros.reshape(-1, shape[1]), self._scheme.bits, shape, 0)
        return self._unsigned(zeros.reshape(shape))

    def _codes(self, stored: Tensor) -> Tensor:
        bits = self._scheme.bits
        if stored.dtype == torch.int32:
            stored = _unpacked(stored, bits, (len(stored), self._module.inputs), 1)
        if stored.dtype == torch.int8:
            return pack_bits(self._unsigned(stored), bits)
        return stored.view(torch.uint8)

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.contiguous().view(torch.uint8) + (1 << self._scheme.bits - 1)


def _unpacked(words: Tensor, bits: int, shape: Shape, axis: int) -> Tensor:
    from compressed_tensors.compressors import unpack_from_int32  # Slow to import.

    signed: Tensor = unpack_from_int32(words, bits, torch.Size(shape), axis)
    return signed

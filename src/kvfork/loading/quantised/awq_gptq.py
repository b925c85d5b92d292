"""AWQ's and GPTQ's layouts. Each int32 has several numbers, from its lowest bits on.

qweight   AWQ: [input, word of outputs]. GPTQ: [word of inputs, output]
qzeros    [span, word of outputs]
scales    [span, output]
g_idx     GPTQ: the span of each input

An AWQ word has its even outputs, and then its odd ones.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvfork.loading.quantised.module import FLOATS, Module, StoredMatrix, rows_of
from kvfork.models.packing.fields import dtype_name, pack_bits, unpack_bits
from kvfork.models.schemes import Quantisation, Scheme
from kvfork.models.spec import Shape


def read_qweight(module: Module, quantisation: Quantisation) -> StoredMatrix:
    outputs, inputs, awq = module.outputs, module.inputs, quantisation.method == "awq"

    def words(count: int, scheme: Scheme) -> int:
        return -(-count * scheme.bits // 32)

    def of_codes(scheme: Scheme) -> Shape:
        return (inputs, words(outputs, scheme)) if awq else (words(inputs, scheme), outputs)

    def of_scales(scheme: Scheme) -> Shape:
        return scheme.scales_for(outputs, inputs)[::-1]

    module.checked("qweight", None, torch.int32)
    scheme = module.choose(quantisation.schemes, {"qweight": of_codes, "scales": of_scales})
    bits, (spans, _), order = scheme.bits, of_scales(scheme), module.order("g_idx", scheme)
    module.checked("qzeros", (spans, words(outputs, scheme)), torch.int32)
    dtype = module.checked("scales", None, *FLOATS).dtype

    def by_output(packed: Tensor) -> Tensor:
        numbers = unpack_bits(packed.contiguous().view(torch.uint8), bits)
        return numbers.unflatten(1, (-1, 2, 4)).mT.flatten(1) if awq else numbers

    def rows() -> Iterator[Tensor]:
        zeros = module.read("qzeros").reshape(spans, -1)
        if quantisation.zeros_less_one:  # Its maker subtracts from whole words, borrows and all.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        zeros = by_output(zeros)
        scales = module.finite("scales", module.read("scales")).reshape(spans, outputs)
        packed = module.read("qweight").reshape(of_codes(scheme))
        for own in module.cuts():
            if awq:
                numbers = by_output(packed[:, own.start // 8 : -(-own.stop // 8)])
                codes = pack_bits(numbers.T[: own.stop - own.start], bits)
            else:
                codes = packed[:, own].T.contiguous().view(torch.uint8)[:, : -(-inputs * bits // 8)]
            yield rows_of(codes, bits, order, scales=scales[:, own].T, zeros=zeros[:, own].T)

    return StoredMatrix(module.name, scheme.format(dtype_name(dtype)), rows, order)

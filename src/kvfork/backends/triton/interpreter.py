"""What differs when Triton's interpreter runs the kernels, as `TRITON_INTERPRET=1` asks."""

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

# These are kernels too, made for the mode in which Triton was first imported. PyTorch may have
# imported it before the variable was set, so they are made again.
max_of, min_of, sum_of, running_sum = (
    triton.jit(f.fn) if INTERPRETED else f for f in (tl.max, tl.min, tl.sum, tl.cumsum)
)
# Heads that one program of an element-wise kernel takes. The interpreter pays by the program.
HEAD_TILE = 512 if INTERPRETED else 8
WIDEN = tl.constexpr(INTERPRETED)  # The interpreter multiplies the bits of bfloat16 as integers.
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that this default will change.


@triton.jit
def product(a, b, added):
    if WIDEN:
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:  # The default would round to 10 bits.
        added = tl.dot(a, b, added, input_precision="ieee")
    else:
        added = tl.dot(a, b, added)
    return added

"""What differs when Triton's interpreter runs the kernels, as `TRITON_INTERPRET=1` asks."""

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

# These are kernels too, made for the mode in which Triton was first imported. PyTorch may have
# imported it before the variable was set, so they are made again.
max_of, min_of, sum_of, running_sum = (
    triton.jit(f.fn) if INTERPRETED else f for f in (tl.max, tl.min, tl.sum, tl.cumsum)
)
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that this default will change.

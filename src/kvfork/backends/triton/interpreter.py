"""What differs when Triton's interpreter runs the kernels, as `TRITON_INTERPRET=1` asks."""

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

if INTERPRETED:
    from triton.runtime.interpreter import TensorHandle

    # The interpreter sets the whole language up again for each call of a jitted function.
    max_of, min_of, sum_of, running_sum = (f.fn for f in (tl.max, tl.min, tl.sum, tl.cumsum))

    def inline(function):
        return function

    def rounded(x, dtype):
        """The interpreter's own conversion to bfloat16 cuts the last bits off."""
        if dtype != tl.bfloat16 or x.dtype == dtype:
            return x.to(dtype)
        bits = torch.from_numpy(_floats(x).copy()).bfloat16().view(torch.uint16).numpy()
        return tl.tensor(TensorHandle(bits, dtype), tl.block_type(dtype, x.shape))

    def product(a, b, added):
        """One chain over the inputs. The order of NumPy's product depends on the shapes."""
        total = _floats(added).copy()
        for left, right in zip(_floats(a).T, _floats(b), strict=True):
            total += left[:, None] * right
        return tl.tensor(TensorHandle(total, tl.float32), added.type)

    def _floats(x):
        values = x.handle.data
        if x.dtype == tl.bfloat16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)

else:
    max_of, min_of, sum_of, running_sum, inline = tl.max, tl.min, tl.sum, tl.cumsum, triton.jit

    @inline
    def rounded(x, dtype):
        return x.to(dtype)

    @inline
    def product(a, b, added):
        if a.dtype == tl.float32:  # The default would round to 10 bits.
            added = tl.dot(a, b, added, input_precision="ieee")
        else:
            added = tl.dot(a, b, added)
        return added

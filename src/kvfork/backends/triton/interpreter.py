"""What differs when Triton's interpreter runs the kernels, as `TRITON_INTERPRET=1` asks."""

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

if INTERPRETED:
    from triton.runtime.interpreter import TensorHandle

    def _tensor(values, dtype):
        kind = tl.block_type(dtype, list(values.shape)) if values.ndim else dtype
        return tl.tensor(TensorHandle(np.atleast_1d(values), dtype), kind)

    def _along(operation, x, axis):
        values = np.ascontiguousarray(x.handle.data)
        return _tensor(operation(values, axis, values.dtype), x.dtype)

    # All are plain functions: for each call of a jitted one, the whole language is set up again.
    max_of, min_of, sum_of, running_sum = (
        partial(_along, operation)
        for operation in (np.fmax.reduce, np.fmin.reduce, np.add.reduce, np.add.accumulate)
    )

    def inline(function):
        return function

    def constant(value):
        return value

    def rounded(x, dtype):
        """The interpreter's own conversion to bfloat16 or FP8 does not round to the nearest."""
        if dtype not in (tl.bfloat16, tl.float8e4nv) or x.dtype == dtype:
            return x.to(dtype)
        values = torch.from_numpy(_floats(x).copy())
        if dtype == tl.bfloat16:
            return _tensor(values.bfloat16().view(torch.uint16).numpy(), dtype)
        return _tensor(values.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), dtype)

    def product(a, b, added):
        """One chain over the inputs. The order of NumPy's product depends on the shapes."""
        total = _floats(added).copy()
        for left, right in zip(_floats(a).T, _floats(b), strict=True):
            total += left[:, None] * right
        return _tensor(total, tl.float32)

    def _floats(x):
        values = x.handle.data
        if x.dtype == tl.bfloat16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        if x.dtype == tl.float8e4nv:
            return torch.from_numpy(values.copy()).view(torch.float8_e4m3fn).float().numpy()
        return values.astype(np.float32, copy=False)

else:
    max_of, min_of, sum_of, running_sum, inline = tl.max, tl.min, tl.sum, tl.cumsum, triton.jit
    # Triton 3.6 does not take a part of a constant for a constant, when it is an argument.
    constant = tl.constexpr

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

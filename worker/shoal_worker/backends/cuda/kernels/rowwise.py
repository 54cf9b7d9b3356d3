"""What lies between two matmuls, in one kernel: a row's operation, and its rounding to F16."""

import triton
import triton.language as tl


@triton.jit
def rowwise(
    x: tl.tensor, picks: tl.tensor, weight: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    width: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor, epsilon: tl.tensor,
    OPERATION: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `out_scales`, `out` is a matmul's operand: F16, times a power of two for each row, so
    that no activation is too large or too small for it.
    """
    row, column = tl.program_id(0), tl.arange(0, COLUMNS)
    inside = column < width
    x += (tl.load(picks + row) if OPERATION == "pick" else row) * x_stride
    values = tl.load(x + column, mask=inside, other=0.0).to(tl.float32)
    if OPERATION == "rms_norm":
        values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
        values *= tl.load(weight + column, mask=inside, other=0.0)
    elif OPERATION == "swiglu":
        up = tl.load(x + width + column, mask=inside, other=0.0).to(tl.float32)
        values = values / (1 + tl.exp(-values)) * up
    if out_scales is not None:
        exponent = tl.max(tl.abs(values).to(tl.int32, bitcast=True)) >> 23
        exponent = tl.minimum(tl.maximum(exponent, 15), 254) - 14  # the largest comes to 2**14
        tl.store(out_scales + row, (exponent << 23).to(tl.float32, bitcast=True))
        values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(out + row * out_stride + column, values, mask=inside)

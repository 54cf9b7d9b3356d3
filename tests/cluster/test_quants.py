import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

from shoal.convert.quants import Mix, encode

K_TYPES = [Type.Q4_K, Type.Q5_K, Type.Q6_K]
# Root mean square errors of `llama-quantize --pure` on the matrix below.
LLAMA_CPP_ERRORS = {Type.Q4_K: 0.10606, Type.Q5_K: 0.05406, Type.Q6_K: 0.02745}


def round_trip(rows, kind):
    return dequantize(encode(rows.astype(np.float32), kind), kind)


@pytest.mark.parametrize("kind", K_TYPES)
def test_k_types_lose_no_more_than_in_llama_cpp(kind):
    rows = np.random.default_rng(0).standard_t(5, (64, 1024))
    error = np.sqrt(np.mean((round_trip(rows, kind) - rows) ** 2))
    assert error < 1.02 * LLAMA_CPP_ERRORS[kind]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", K_TYPES)
@pytest.mark.parametrize(
    "row",
    [
        np.zeros(256),
        np.full(256, 0.5),
        np.full(256, -0.5),
        np.full(256, 1e-30),
        np.eye(256)[7] * 300,
        np.linspace(1, 1.2, 256),
    ],
)
def test_degenerate_blocks_survive(kind, row):
    tolerance = 0.04 * np.abs(row).max() + 1e-20
    np.testing.assert_allclose(round_trip(row[None], kind)[0], row, atol=tolerance)


def test_the_medium_mix_gives_six_bits_where_llama_quantize_does():
    mix, shape = Mix("Q4_K_M", layers=16, tied=True), (256, 256)
    for role in ("attn_v", "ffn_down"):
        six = [i for i in range(16) if mix.type_of(f"blk.{i}.{role}.weight", shape) == Type.Q6_K]
        assert six == [0, 1, 4, 7, 10, 13, 14, 15]
    assert mix.type_of("blk.0.attn_q.weight", shape) == Type.Q4_K
    assert mix.type_of("token_embd.weight", shape) == Type.Q6_K
    assert Mix("Q4_K_M", 16, tied=False).type_of("token_embd.weight", shape) == Type.Q4_K


@pytest.mark.parametrize(
    ("quant", "row", "expected"),
    [
        ("Q4_K_M", 576, Type.Q5_0),
        ("Q5_K_M", 576, Type.Q8_0),
        ("Q6_K", 576, Type.Q8_0),
        ("Q4_K_M", 100, Type.F16),
    ],
)
def test_rows_that_are_not_whole_blocks_fall_back(quant, row, expected):
    assert Mix(quant, 16, tied=False).type_of("blk.0.ffn_up.weight", (8, row)) == expected

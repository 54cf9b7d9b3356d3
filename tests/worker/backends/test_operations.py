"""Each operation against its NumPy definition, on every instruction set that this CPU has."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from shoal_core.modelfile import Tensor
from shoal_worker.backends.cpu.isa import supported
from shoal_worker.backends.cpu.program import CpuProgram
from shoal_worker.backends.interface import (
    TENSOR_TYPES,
    Attention,
    Capacity,
    Linear,
    Norm,
    Rotation,
    Span,
)
from shoal_worker.cache.kinds import FullAttention
from tests.support.reference import Reference

TYPES = pytest.mark.parametrize("kind", sorted(TENSOR_TYPES), ids=lambda kind: kind.name)
# Where a block keeps its F16 factors. Every other byte may be anything.
FACTORS = dict.fromkeys([Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K], slice(0, 4))
FACTORS[Type.Q6_K] = slice(208, 210)


@pytest.fixture(params=supported(), ids=lambda isa: isa.name)
def isa(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def tensor(tmp_path, rng):
    """Floats as given, or a matrix of random blocks, in which `fill` replaces the random bytes."""
    paths = (tmp_path / str(number) for number in itertools.count())

    def make(values=None, kind=Type.F32, shape=None, fill=None):
        block, size = gguf.GGML_QUANT_SIZES[kind]
        if block == 1:
            values = rng.standard_normal(shape) if values is None else values
            shape, data = values.shape, gguf.quantize(values.astype(np.float32), kind)
        else:
            data = rng.integers(0, 256, (np.prod(shape) // block, size), np.uint8)
            data[:] = data if fill is None else fill
            factors = data[:, FACTORS.get(kind, slice(0, 2))].view(np.float16)
            factors[:] = rng.uniform(-0.01, 0.01, factors.shape)
        data.tofile(path := next(paths))
        return Tensor("test", kind, tuple(shape), path, 0, data.nbytes)

    return make


def compute(forward, isa, count, steps=None, threads=2):
    """Tokens 0 to `count` - 1, in steps of the given sizes, through scattered blocks."""
    capacity = Capacity(1024, count, 1, {FullAttention(): 32})
    program = CpuProgram(SimpleNamespace(forward=forward), capacity, threads, isa=isa)
    tables = {FullAttention(): np.random.default_rng(1).permutation(32).tolist()}
    edges = itertools.pairwise(itertools.accumulate(steps or [count], initial=0))
    spans = (Span(range(start, stop), start, tables, False) for start, stop in edges)
    return np.concatenate([program.run([span]) or program.logits() for span in spans])


def assert_defined(forward, isa, count, tolerance=1e-5):
    got, want = compute(forward, isa, count), forward(Reference(list(range(count))))
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())
    return got


@TYPES
def test_embedding_rows_equal_the_dequantized_table(isa, tensor, kind):
    table = tensor(kind=kind, shape=(45, 512))
    assert_defined(lambda ops: ops.embed(table), isa, 45, tolerance=1e-6)


@TYPES
def test_linear_is_right_and_the_same_for_every_batch(isa, tensor, rng, kind):
    inputs = 768 if gguf.GGML_QUANT_SIZES[kind][0] > 1 else 101
    x, residual = tensor(shape=(91, inputs)), tensor(shape=(91, 77))
    layer = Linear((tensor(kind=kind, shape=(77, inputs)),), rng.standard_normal(77, np.float32))

    def forward(ops):
        return ops.linear(ops.embed(x), layer, residual=ops.embed(residual))

    whole = assert_defined(forward, isa, 91)
    assert np.array_equal(compute(forward, isa, 91, steps=range(1, 14), threads=3), whole)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q5_0, Type.Q5_1, Type.Q4_K, Type.Q5_K, Type.Q6_K])
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_weights_and_inputs_do_not_saturate(isa, tensor, kind, fill):
    x = tensor(np.array([[1.0] * 256, [-1.0] * 256, [0.0] * 256]))
    layer = Linear((tensor(kind=kind, shape=(8, 256), fill=fill),))
    assert_defined(lambda ops: ops.linear(ops.embed(x), layer), isa, 3)


def test_matrices_of_different_types_lie_side_by_side(isa, tensor):
    kinds = {Type.Q4_K: 20, Type.Q6_K: 7, Type.F16: 33, Type.Q8_0: 3}
    weights = [tensor(kind=kind, shape=(rows, 256)) for kind, rows in kinds.items()]
    x, layer = tensor(shape=(5, 256)), Linear((*weights, tensor(kind=Type.Q8_0, shape=(9, 256))))
    assert_defined(lambda ops: ops.linear(ops.embed(x), layer), isa, 5)


def test_a_long_batch_is_cut_into_runs_of_tokens(isa, tensor):
    x, layer = tensor(shape=(130, 8192)), Linear((tensor(kind=Type.Q4_0, shape=(40, 8192)),))
    assert_defined(lambda ops: ops.linear(ops.embed(x), layer), isa, 130)


def test_a_nan_survives_quantization_and_stays_in_its_row(isa, tensor, rng):
    values = rng.standard_normal((3, 256))
    values[1, 200] = np.nan
    x, layer = tensor(values), Linear((tensor(kind=Type.Q8_0, shape=(8, 256)),))
    result = compute(lambda ops: ops.linear(ops.embed(x), layer), isa, 3)
    assert np.isnan(result).tolist() == [[False] * 8, [True] * 8, [False] * 8]


@pytest.mark.parametrize("width", [64, 101])
def test_rms_norm(isa, tensor, rng, width):
    x, norm = tensor(shape=(9, width)), Norm(rng.standard_normal(width, np.float32), 0.1)
    assert_defined(lambda ops: ops.rms_norm(ops.embed(x), norm), isa, 9, tolerance=1e-6)


def test_swiglu_is_accurate_over_the_whole_range(isa, tensor):
    gates = np.concatenate([np.linspace(-12, 12, 201), [-1e30, -200, 200, 1e30]]).astype("f4")
    x = tensor(np.concatenate([gates, np.full_like(gates, 3)])[None])
    got = compute(lambda ops: ops.swiglu(ops.embed(x)), isa, 1)
    np.testing.assert_allclose(got, Reference([0]).swiglu(x.floats().astype("f8")), rtol=1e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "adjacent", "normed"),
    [(9, 3, 64, 32, True, False), (7, 1, 128, 64, False, True), (2, 2, 100, 12, False, True)],
)
def test_attention_is_right_and_the_same_for_every_chunking(
    isa, tensor, rng, heads, kv_heads, size, pairs, adjacent, normed
):
    rotation = Rotation(1000.0 ** (-np.arange(pairs) / pairs), adjacent, magnitude=1.1)
    norms = [Norm(rng.uniform(0.5, 1.5, size).astype("f4"), 1e-6) for _ in range(2 * normed)]
    layer = Attention(heads, kv_heads, size, 2 / size**0.5, rotation, *norms)
    qkv = tensor(shape=(600, (heads + 2 * kv_heads) * size))

    def forward(ops):
        return ops.attention(ops.embed(qkv), layer)

    # A key on the edge between two F16 values may round either way, by one part in 2,048.
    whole = assert_defined(forward, isa, 600, tolerance=5e-4)
    for steps, threads in ([1] * 600, 3), ([3] * 200, 2), ([255, 2, 33, 310], 1):
        assert np.array_equal(compute(forward, isa, 600, steps, threads), whole)


def test_the_cache_rounds_values_to_f16_exactly(isa, tensor):
    edges = [65504, 65519.9, 65520, 1e9, 2**-24, 2**-25, 3 * 2**-25, 6.1e-5, 1 + 2**-11]
    values = np.resize(np.array([*edges, 1 + 3 * 2**-11, np.nan], "f4"), 64) * ([1, -1] * 32)
    qkv = tensor(np.concatenate([np.zeros(64 * 4), values])[None])
    layer = Attention(3, 1, 64, 1.0, Rotation(np.ones(32), adjacent=True))
    got = compute(lambda ops: ops.attention(ops.embed(qkv), layer), isa, 1)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(got[0, :64], values.astype(np.float16))


def test_a_cpu_without_extensions_takes_the_portable_path():
    tests = "portable and (Q8_0 or F16 or exactly) and not saturate"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k"]
    baseline = os.environ | {"NUMBA_CPU_NAME": "generic"}
    result = subprocess.run([*command, tests], env=baseline, capture_output=True, text=True)
    assert "7 passed" in result.stdout, result.stdout + result.stderr

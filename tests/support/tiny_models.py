"""GGUF models of random weights, the same bytes on every run.

`tests/oracle/logprobs.json` holds llama.cpp's answers for each of `MODELS`: after a change to a
spec, the generator or a quantizer, record them again.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quant_shape_to_byte_shape

from shoal.convert.quants import QUANTS, Mix, encode, file_type
from shoal.convert.writer import PendingTensor, write_gguf
from shoal_core.modelfile import ModelFile, Tensor
from tests.support import vocabularies


@dataclass(frozen=True)
class Spec:
    architecture: str = "llama"
    layers: int = 4
    width: int = 256
    feed_forward: int = 512
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    context: int = 1024
    tied: bool = False
    biases: bool = False  # on every matrix of a llama's layers; qwen2 always has its three
    rope_freqs: tuple[float, ...] = ()  # a divisor for each pair of a head
    keys: Mapping[str, Any] = field(default_factory=dict)  # under the architecture's prefix
    weights: Type | str = Type.F16  # a type for every matrix, or a mix such as "Q4_K_M"
    vocabulary: str = "bpe"  # a function in `vocabularies`
    row_pool: int | None = None  # draw rows from this many: quantizing a billion takes minutes


_DIVISORS = tuple(min(max(pair - 2, 1), 8) for pair in range(32))
_YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}

MODELS = {
    "llama": Spec(),
    "llama-rope-freqs": Spec(rope_freqs=_DIVISORS, keys={"rope.freq_base": 500000.0}),
    "llama-linear": Spec(keys={"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}),
    "llama-linear-legacy": Spec(keys={"rope.scale_linear": 4.0}),
    "llama-yarn": Spec(keys=_YARN),
    "llama-tied": Spec(tied=True),
    "llama-biases": Spec(biases=True),
    "llama-head-80": Spec(width=320, kv_heads=4, head_size=80),
    "llama-partial-rope": Spec(width=320, head_size=80, keys={"rope.dimension_count": 32}),
    "llama-sentencepiece": Spec(vocabulary="sentencepiece"),
    "qwen2": Spec("qwen2", kv_heads=1, keys={"rope.freq_base": 1e6}),
    "qwen3": Spec("qwen3", head_size=128, tied=True, keys={"rope.freq_base": 1e6}),
    **{f"llama-{kind.name.lower()}": Spec(weights=kind) for kind in QUANTS.values()},
    "llama-q4_1": Spec(weights=Type.Q4_1),
    "llama-q5_1": Spec(weights=Type.Q5_1),
    "llama-q4_k_m": Spec(weights="Q4_K_M"),
    # Rows of 192 are not whole K blocks, so this one is Q5_0 and Q8_0 too.
    "llama-q4_k_m-narrow": Spec(weights="Q4_K_M", width=192, heads=3, kv_heads=1, tied=True),
}

# Few enough operations for Triton's interpreter.
SMALLEST = Spec(layers=1, width=128, feed_forward=128, heads=2, kv_heads=1, tied=True)

# The shape of Llama 3.2 1B, for benchmarks.
LLAMA_1B = Spec(
    layers=16,
    width=2048,
    feed_forward=8192,
    heads=32,
    kv_heads=8,
    context=8192,
    tied=True,
    weights="Q4_K_M",
    row_pool=1024,
)

# The shape of Llama 3 8B, whose vocabulary has 128,256 tokens.
LLAMA_8B = Spec(
    layers=32,
    width=4096,
    feed_forward=14336,
    heads=32,
    kv_heads=8,
    head_size=128,
    context=8192,
    keys={"rope.freq_base": 500000.0},
    weights="Q4_K_M",
    row_pool=256,
)

# Sharp enough that a wrong position moves the logits, and not so sharp that rounding does.
_GAINS = {"attn_q": 1.2, "attn_k": 1.2, "attn_q_norm": 1.2, "attn_k_norm": 1.2, "output": 1.4}


def build(name: str, folder: Path) -> Path:
    spec = MODELS[name]
    return write(spec, folder / f"{name}.gguf", getattr(vocabularies, spec.vocabulary)())


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def write(spec: Spec, path: Path, vocabulary: Mapping[str, Any]) -> Path:
    """Of `vocabulary`, which may be another model's metadata, only `tokenizer.*` is used."""
    tokenizer = {key: value for key, value in vocabulary.items() if key.startswith("tokenizer.")}
    rng, pools = np.random.default_rng(0), {}

    def tensor(name, shape):
        kind, role = _type_of(spec, name, shape), name.split(".")[-2]
        gain = _GAINS.get("output" if spec.tied and role == "token_embd" else role, 1.0)

        def draw(*size):
            return rng.standard_normal(size, np.float32)

        def chunks():
            if len(shape) == 1:
                mean = 0 if name.endswith(".bias") else 1
                yield encode((mean + draw(1, *shape) / 4) * gain, kind)
                return
            rows, inputs = shape
            scale = 1.0 if role == "token_embd" and not spec.tied else gain / math.sqrt(inputs)
            if spec.row_pool is None:
                yield encode(draw(rows, inputs) * scale, kind)
                return
            if (key := (kind, inputs, scale)) not in pools:
                pools[key] = encode(draw(spec.row_pool, inputs) * scale, kind)
            yield pools[key][rng.integers(spec.row_pool, size=rows)]

        return PendingTensor(name, kind, shape, chunks())

    shapes = _shapes(spec, len(tokenizer["tokenizer.ggml.tokens"]))
    tensors = [tensor(name, shape) for name, shape in shapes.items()]
    if spec.rope_freqs:
        divisors = np.array(spec.rope_freqs, np.float32)
        tensors.append(
            PendingTensor("rope_freqs.weight", Type.F32, divisors.shape, [divisors.view(np.uint8)])
        )
    write_gguf(path, _metadata(spec) | tokenizer, tensors)
    return path


def outline(spec: Spec, tokens: int, folder: Path) -> ModelFile:
    """A model of any size, to plan and compile for. Only its vectors can be read."""
    (path := folder / "zeros").write_bytes(bytes(1 << 18))
    tensors = {}
    for name, shape in _shapes(spec, tokens).items():
        kind = _type_of(spec, name, shape)
        size = math.prod(quant_shape_to_byte_shape(shape, kind))
        tensors[name] = Tensor(name, kind, shape, path, 0, size)
    return ModelFile(path, _metadata(spec) | {"tokenizer.ggml.tokens": [""] * tokens}, tensors)


def _type_of(spec, name, shape):
    if isinstance(spec.weights, str):
        return Mix(spec.weights, spec.layers, spec.tied).type_of(name, shape)
    return spec.weights if len(shape) == 2 else Type.F32


def _metadata(spec):
    keys = {
        "context_length": spec.context,
        "embedding_length": spec.width,
        "feed_forward_length": spec.feed_forward,
        "block_count": spec.layers,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **spec.keys,
    }
    if spec.heads * spec.head_size != spec.width:
        keys |= {"attention.key_length": spec.head_size, "attention.value_length": spec.head_size}
    general = {"general.architecture": spec.architecture}
    if isinstance(spec.weights, str):
        general["general.file_type"] = file_type(spec.weights)
    return general | {f"{spec.architecture}.{key}": value for key, value in keys.items()}


def _shapes(spec, tokens):
    width, inner = spec.width, spec.feed_forward
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    qkv = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    matrices = qkv | {
        "attn_output": (width, queries),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    norms = {"attn_norm": (width,), "ffn_norm": (width,)}
    if spec.architecture == "qwen3":
        norms |= {"attn_q_norm": (spec.head_size,), "attn_k_norm": (spec.head_size,)}
    biased = matrices if spec.biases else qkv if spec.architecture == "qwen2" else {}
    layer = {f"{role}.weight": shape for role, shape in (norms | matrices).items()}
    layer |= {f"{role}.bias": shape[:1] for role, shape in biased.items()}
    return {
        "token_embd.weight": (tokens, width),
        **{f"blk.{i}.{name}": shape for i in range(spec.layers) for name, shape in layer.items()},
        "output_norm.weight": (width,),
        **({} if spec.tied else {"output.weight": (tokens, width)}),
    }

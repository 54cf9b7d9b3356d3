"""From config.json to GGUF's keys and tensor names. What GGUF cannot say is refused."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from gguf import GGMLQuantizationType
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from shoal.convert.checkpoint import read_json
from shoal.convert.writer import PendingTensor
from shoal_core.errors import ModelError
from shoal_core.modelfile import Tensor

# Hugging Face's model_type, and GGUF's architecture.
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}

# Options that change the arithmetic and that GGUF has no key for, with the value it assumes.
_ASSUMED = {"hidden_act": "silu", "rope_interleaved": False, "partial_rotary_factor": 1}
_ASSUMED_IN_ROPE = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}


class _Kind(BaseModel):
    model_type: str
    architectures: list[str] | None = None
    quantization_config: object = None


class Rope(BaseModel):
    model_config = ConfigDict(extra="allow")

    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0


class Config(BaseModel):
    model_config = ConfigDict(extra="allow")

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Weight:
    name: str  # in the GGUF file
    source: Tensor
    row_order: list[int]  # applied to each run of that many rows


@dataclass(frozen=True)
class Architecture:
    folder: Path
    config: Config

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        kind = read_json(path, _Kind)
        if kind.model_type not in _ARCHITECTURES:
            known = ", ".join(_ARCHITECTURES)
            raise ModelError(f"{path}: cannot convert {kind.model_type} models, only {known}")
        if kind.architectures and not kind.architectures[0].endswith("ForCausalLM"):
            raise ModelError(f"{path}: {kind.architectures[0]} is not a model that generates text")
        if kind.quantization_config:
            raise ModelError(f"{path}: has a quantization_config; convert the unquantized model")
        architecture = cls(folder, read_json(path, Config))
        for option in architecture._unsupported_options():
            raise ModelError(f"{path}: cannot convert a model with {option}")
        return architecture

    @property
    def name(self) -> str:
        return _ARCHITECTURES[self.config.model_type]

    @property
    def rope(self) -> Rope:
        return self.config.rope_scaling or self.config.rope_parameters or Rope.model_validate({})

    @property
    def rope_base(self) -> float:
        newer = self.config.rope_parameters
        return (newer and newer.rope_theta) or self.rope.rope_theta or self.config.rope_theta

    @property
    def trained_context(self) -> int:
        return self.rope.original_max_position_embeddings or self.config.max_position_embeddings

    @property
    def kv_heads(self) -> int:
        return self.config.num_key_value_heads or self.config.num_attention_heads

    @property
    def head_size(self) -> int:
        shared_out = self.config.hidden_size // self.config.num_attention_heads
        return self.config.head_dim or (128 if self.name == "qwen3" else shared_out)

    def metadata(self) -> dict[str, Any]:
        config, rope = self.config, self.rope
        keys: dict[str, Any] = {
            "vocab_size": config.vocab_size,
            "context_length": self._context_length(),
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
        }
        if rope.rope_type in ("linear", "yarn"):
            keys |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
        if rope.rope_type == "yarn":
            keys["rope.scaling.original_context_length"] = self.trained_context
        prefixed = {f"{self.name}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.name, **prefixed}

    def derived_tensors(self) -> list[PendingTensor]:
        """Llama 3's scaling, as a divisor a frequency: 1 for fast ones, `factor` for slow ones."""
        rope = self.rope
        if rope.rope_type != "llama3":
            return []
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = frequencies * self.trained_context / (2 * math.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
        divisors = (1 / kept).astype(np.float32)
        chunks = [divisors.view(np.uint8)]
        return [PendingTensor("rope_freqs.weight", GGMLQuantizationType.F32, kept.shape, chunks)]

    def weights(self, tensors: Mapping[str, Tensor]) -> list[Weight]:
        """Pair the checkpoint's tensors, one to one, with those that the configuration implies."""
        # Hugging Face rotates the halves of a head against each other; GGUF's llama, neighbours.
        half = self.head_size // 2
        interleaved = [row + side for row in range(half) for side in (0, half)]
        unclaimed, weights = dict(tensors), []
        for theirs, ours, shape in self._expected_tensors():
            if (source := unclaimed.pop(theirs, None)) is None:
                raise ModelError(f"{self.folder}: the tensor {theirs} is missing")
            if source.shape != shape:
                raise ModelError(f"{source.path}: {theirs} is {source.shape}, not {shape}")
            rotated = self.name == "llama" and ours.split(".")[-2] in ("attn_q", "attn_k")
            weights.append(Weight(ours, source, interleaved if rotated else [0]))
        for name, source in unclaimed.items():
            # Some checkpoints also store a tied head, or the rotary frequencies.
            if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq"):
                raise ModelError(f"{source.path}: {self.name} has no place for the tensor {name}")
        return weights

    def _unsupported_options(self) -> Iterator[str]:
        options, rope = self.config.model_extra or {}, self.rope
        for key, assumed in _ASSUMED.items():
            if options.get(key) not in (None, assumed):
                yield f"{key} = {options[key]}"
        scalings = ["default", "linear", "yarn", *(["llama3"] if self.name == "llama" else [])]
        if rope.rope_type not in scalings:
            yield f"the RoPE type {rope.rope_type}"
        for key, value in (rope.model_extra or {}).items():
            if key not in ("type", "finetuned") and value not in (None, _ASSUMED_IN_ROPE.get(key)):
                yield f"the RoPE option {key} = {value}"
        if self.name == "qwen3" and self.config.attention_bias:
            yield "attention_bias = True"
        queries = self.head_size * self.config.num_attention_heads
        if self.name == "qwen2" and queries != self.config.hidden_size:
            yield f"head_dim = {self.head_size}"

    def _context_length(self) -> int:
        config = self.config
        length = config.max_position_embeddings
        if self.rope.rope_type == "yarn":
            length = max(length, int(self.trained_context * self.rope.factor))
        if config.sliding_window and (config.model_type == "mistral" or config.use_sliding_window):
            # These architectures have no window in GGUF. Within one, full attention is the same.
            length = min(length, config.sliding_window)
        return length

    def _expected_tensors(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Hugging Face's name, GGUF's name and the shape."""
        config = self.config
        table = (config.vocab_size, config.hidden_size)
        yield "model.embed_tokens.weight", "token_embd.weight", table
        for layer in range(config.num_hidden_layers):
            for theirs, ours, shape, biased in self._layer_modules():
                theirs, ours = f"model.layers.{layer}.{theirs}", f"blk.{layer}.{ours}"
                yield f"{theirs}.weight", f"{ours}.weight", shape
                if biased:
                    yield f"{theirs}.bias", f"{ours}.bias", shape[:1]
        yield "model.norm.weight", "output_norm.weight", (config.hidden_size,)
        if not config.tie_word_embeddings:
            yield "lm_head.weight", "output.weight", table

    def _layer_modules(self) -> Iterator[tuple[str, str, tuple[int, ...], bool]]:
        config = self.config
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        output_bias = self.name == "llama" and config.attention_bias
        qkv_bias = self.name == "qwen2" or output_bias
        mlp_bias = self.name == "llama" and config.mlp_bias
        yield "input_layernorm", "attn_norm", (width,), False
        yield "self_attn.q_proj", "attn_q", (queries, width), qkv_bias
        yield "self_attn.k_proj", "attn_k", (keys, width), qkv_bias
        yield "self_attn.v_proj", "attn_v", (keys, width), qkv_bias
        yield "self_attn.o_proj", "attn_output", (width, queries), output_bias
        if self.name == "qwen3":
            yield "self_attn.q_norm", "attn_q_norm", (self.head_size,), False
            yield "self_attn.k_norm", "attn_k_norm", (self.head_size,), False
        yield "post_attention_layernorm", "ffn_norm", (width,), False
        yield "mlp.gate_proj", "ffn_gate", (inner, width), mlp_bias
        yield "mlp.up_proj", "ffn_up", (inner, width), mlp_bias
        yield "mlp.down_proj", "ffn_down", (width, inner), mlp_bias

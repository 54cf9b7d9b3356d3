"""The decoder that the attention families share. A family is a line of options."""

from dataclasses import dataclass

from shoal_core.modelfile import ModelFile
from shoal_worker.backends.interface import Attention, Linear, Norm, Ops, Rows
from shoal_worker.cache.kinds import LayerState
from shoal_worker.models.rope import read_rotation
from shoal_worker.models.weights import Weights

_MAX_HEAD_SIZE = 512  # a kernel holds a whole head as one vector


@dataclass(frozen=True)
class Family:
    """What GGUF leaves unsaid about an architecture."""

    adjacent_pairs: bool  # the RoPE style. It has no default: a wrong one writes plausible text
    head_norms: bool = False


FAMILIES = {
    "llama": Family(adjacent_pairs=True),
    "qwen2": Family(adjacent_pairs=False),
    "qwen3": Family(adjacent_pairs=False, head_norms=True),
}


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    attention_output: Linear
    feed_forward_norm: Norm
    gate_and_up: Linear
    down: Linear


def _feed_forward(ops: Ops[Rows], x: Rows, layer: Layer) -> Rows:
    """A function, so that its wide rows are let go, and the next layer's take their memory."""
    gate_and_up = ops.linear(ops.rms_norm(x, layer.feed_forward_norm), layer.gate_and_up)
    return ops.linear(ops.swiglu(gate_and_up), layer.down, residual=x)


class Decoder:
    """Checks a file against its architecture, reading only its small tensors."""

    def __init__(self, file: ModelFile) -> None:
        if file.architecture not in FAMILIES:
            known = ", ".join(FAMILIES)
            raise file.error(f"unknown architecture {file.architecture!r} (Shoal runs {known})")
        self._file, self._family, self._weights = file, FAMILIES[file.architecture], Weights(file)
        if file.get(f"{file.architecture}.expert_count", int, 0):
            raise file.error("a mixture of experts is not supported")
        if not file.get(f"{file.architecture}.attention.causal", bool, True):
            raise file.error("attention that is not causal is not supported")

        self.trained_context = self._count("context_length")
        self.vocabulary = len(file.get("tokenizer.ggml.tokens", list))
        self.width = self._count("embedding_length")
        self.heads = self._count("attention.head_count")
        self.kv_heads = self._count("attention.head_count_kv", self.heads)
        self.head_size = self._count("attention.key_length", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise file.error(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.head_size > _MAX_HEAD_SIZE:
            raise file.error(f"the head size is {self.head_size:,}; the limit is {_MAX_HEAD_SIZE}")
        self._epsilon = file.get(f"{file.architecture}.attention.layer_norm_rms_epsilon", float)
        weights = self._weights
        self.rotation = read_rotation(file, weights, self.head_size, self._family.adjacent_pairs)

        self.embedding = weights.take("token_embd.weight", self.vocabulary, self.width)
        self.layers = [self._layer(f"blk.{index}") for index in range(self._count("block_count"))]
        self.output_norm = weights.norm("output_norm", self.width, self._epsilon)
        self.tied = "output.weight" not in weights
        head = "token_embd" if self.tied else "output"
        self.output = weights.linear(self.width, {head: self.vocabulary})
        weights.finish()

    @property
    def states(self) -> list[LayerState]:
        return [layer.attention.state for layer in self.layers]

    def forward(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self.embedding)
        for layer in self.layers:
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm), layer.qkv)
            attended = ops.attention(qkv, layer.attention)
            if layer is self.layers[-1]:  # the cache is written; the rest only makes logits
                x, attended = ops.outputs(x), ops.outputs(attended)
            x = ops.linear(attended, layer.attention_output, residual=x)
            x = _feed_forward(ops, x, layer)
        return ops.linear(ops.rms_norm(x, self.output_norm), self.output)

    def _layer(self, name: str) -> Layer:
        weights, width, size = self._weights, self.width, self.head_size
        queries, keys = self.heads * size, self.kv_heads * size
        hidden = self._count("feed_forward_length")
        scale = self._file.get(f"{self._file.architecture}.attention.scale", float, 0.0)
        head_norms = [
            weights.norm(f"{name}.attn_{part}_norm", size, self._epsilon)
            for part in ("qk" if self._family.head_norms else "")
        ]
        projections = {f"{name}.attn_q": queries, f"{name}.attn_k": keys, f"{name}.attn_v": keys}
        return Layer(
            weights.norm(f"{name}.attn_norm", width, self._epsilon),
            weights.linear(width, projections),
            Attention(
                self.heads, self.kv_heads, size, scale or size**-0.5, self.rotation, *head_norms
            ),
            weights.linear(queries, {f"{name}.attn_output": width}),
            weights.norm(f"{name}.ffn_norm", width, self._epsilon),
            weights.linear(width, {f"{name}.ffn_gate": hidden, f"{name}.ffn_up": hidden}),
            weights.linear(hidden, {f"{name}.ffn_down": width}),
        )

    def _count(self, key: str, default: int | None = None) -> int:
        key = f"{self._file.architecture}.{key}"
        count = self._file.get(key, int) if default is None else self._file.get(key, int, default)
        if count < 1:
            raise self._file.error(f"the key {key} is {count}, and must be at least 1")
        return count

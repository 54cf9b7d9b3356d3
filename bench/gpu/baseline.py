"""transformers as it comes: a llama of random BF16 weights, driven by `generate`."""

from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support.tiny_models import Spec


def transformers_for(
    spec: Spec, vocabulary: int, device: str = "cuda"
) -> Callable[[list[list[int]], int], object]:
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=spec.width,
        intermediate_size=spec.feed_forward,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        max_position_embeddings=spec.context,
        eos_token_id=None,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts, device=device)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
        assert out.shape[1] == ids.shape[1] + count
        return out.tolist()

    return generate

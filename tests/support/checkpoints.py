"""Tiny Hugging Face folders, laid out as `transformers` saves them."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support import vocabularies

WIDTH, INNER, HEADS, KV_HEADS, HEAD_SIZE, LAYERS, ROWS = 64, 256, 4, 2, 16, 2, 512
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def write(folder, model_type="llama", *, shards=1, tensors=None, **options):
    """`options` go to config.json. `tensors` are added, or removed where they are None."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": model_type,
        "vocab_size": ROWS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 1024,
        **options,
    }
    edit(folder / "config.json", **config)
    _write_tokenizer(folder)
    weights = {k: v for k, v in (_weights(config) | (tensors or {})).items() if v is not None}
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return weights
    homes = {name: f"model-{i % shards + 1:05}.safetensors" for i, name in enumerate(weights)}
    for home in set(homes.values()):
        save_file({k: v for k, v in weights.items() if homes[k] == home}, folder / home)
    edit(folder / "model.safetensors.index.json", weight_map=homes)
    return weights


def edit(path, **fields):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | fields, indent=1))


def _write_tokenizer(folder):
    vocabulary = vocabularies.bpe()
    ids = {text: id_ for id_, text in enumerate(vocabulary["tokenizer.ggml.tokens"])}
    added = [
        {"id": id_, "content": text, "special": "|" in text}
        for text, id_ in ids.items()
        if text.startswith("<") and text.endswith(">")
    ]
    model = {"type": "BPE", "vocab": ids, "merges": vocabulary["tokenizer.ggml.merges"]}
    edit(folder / "tokenizer.json", model=model, added_tokens=added, pre_tokenizer=BYTE_LEVEL)
    edit(
        folder / "tokenizer_config.json",
        bos_token="<|endoftext|>",
        eos_token={"content": "<|im_end|>"},
        chat_template=vocabularies.CHATML,
    )


def _weights(config):
    queries, keys = HEADS * config["head_dim"], KV_HEADS * config["head_dim"]
    layer = {
        "input_layernorm.weight": (WIDTH,),
        "post_attention_layernorm.weight": (WIDTH,),
        "self_attn.q_proj.weight": (queries, WIDTH),
        "self_attn.k_proj.weight": (keys, WIDTH),
        "self_attn.v_proj.weight": (keys, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, queries),
        "mlp.gate_proj.weight": (INNER, WIDTH),
        "mlp.up_proj.weight": (INNER, WIDTH),
        "mlp.down_proj.weight": (WIDTH, INNER),
    }
    for name, shape in list(layer.items()):
        if (
            (name.startswith("self_attn") and config.get("attention_bias"))
            or (name.startswith("mlp") and config.get("mlp_bias"))
            or (config["model_type"] == "qwen2" and name[10:12] in ("q_", "k_", "v_"))
        ):
            layer[name.replace("weight", "bias")] = shape[:1]
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{part}_norm.weight": (config["head_dim"],) for part in "qk"}
    shapes = {f"model.layers.{i}.{k}": v for i in range(LAYERS) for k, v in layer.items()}
    shapes |= {"model.embed_tokens.weight": (ROWS, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (ROWS, WIDTH)
    rng = np.random.default_rng(0)
    return {
        name: (("norm" in name) + rng.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float16)
        for name, shape in shapes.items()
    }

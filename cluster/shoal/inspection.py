"""What a model is, and what it would take to serve it on this machine."""

import math
from collections import Counter

from rich.filesize import decimal

from shoal_core.config import ModelOptions
from shoal_core.errors import ModelError
from shoal_core.modelfile import ModelFile
from shoal_router.text.tokenizer import Tokenizer
from shoal_worker import sizing
from shoal_worker.models.decoder import Decoder


def describe(
    name: str, file: ModelFile, options: ModelOptions, budget: sizing.Budget
) -> dict[str, str]:
    """Raises if the model cannot be served at all. That it does not fit here is only a line."""
    model, tokenizer = Decoder(file), Tokenizer(file)
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.size
    shares = ", ".join(f"{kind} {size / file.size:.1%}" for kind, size in sizes.most_common())
    parameters = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
    scheme = "BPE" if file.get("tokenizer.ggml.model", str) == "gpt2" else "SentencePiece"
    try:
        plan = sizing.deploy(name, file, options, budget)
        total = decimal(budget.needed(plan.cache_tokens))
        serving = f"--ctx {plan.context} --cache-tokens {plan.cache_tokens}, in at most {total}"
    except ModelError as error:
        serving = str(error)
    return {
        "Model": name,
        "File": str(file.path),
        "Architecture": f"{file.architecture}, {parameters / 1e6:,.0f} million parameters",
        "Layers": f"{len(model.layers)} of width {model.width:,}; {model.heads} heads of size "
        f"{model.head_size}, {model.kv_heads} KV heads",
        "Context": f"{model.trained_context:,} tokens",
        "Tokenizer": f"{scheme}, {tokenizer.size:,} tokens",
        "Chat template": "yes" if "tokenizer.chat_template" in file.metadata else "none",
        "Weights": f"{decimal(file.size)}: {shares}",
        "Device": budget.name,
        "Memory needed": f"{decimal(budget.fixed)}, and {decimal(budget.per_token)} for "
        "each cached token",
        "Memory available": f"{decimal(budget.memory)}, enough for {budget.tokens:,} cached tokens",
        "Would serve with": serving,
    }

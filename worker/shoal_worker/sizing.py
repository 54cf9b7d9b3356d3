"""What a model needs, what this machine has, and the context and cache that follow from the two."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.filesize import decimal

from shoal_core.config import ModelOptions
from shoal_core.messages import Deployment
from shoal_core.modelfile import ModelFile
from shoal_worker.backends.interface import Capacity
from shoal_worker.cache.kinds import BLOCK_TOKENS, blocks_for
from shoal_worker.models.decoder import Decoder

_RUNTIME_BYTES = 450_000_000  # the interpreter, Ray's part and the compiler at work
_DEFAULT_CONTEXTS = 16
_CGROUP = Path("/sys/fs/cgroup")  # a container's limits


@dataclass(frozen=True)
class Footprint:
    fixed: int  # bytes
    per_token: int

    @classmethod
    def of(cls, file: ModelFile, model: Decoder, options: ModelOptions) -> "Footprint":
        per_block = sum(state.block_bytes for state in model.states)
        layer = model.layers[0]
        row = 4 * layer.qkv.outputs + 2 * layer.gate_and_up.outputs  # bounds a layer's live floats
        floats = _step_tokens(options) * row + options.max_running * model.vocabulary
        return cls(file.size + _RUNTIME_BYTES + 4 * floats, per_block // BLOCK_TOKENS)

    def tokens_in(self, memory: int) -> int:
        return max(memory - self.fixed, 0) // self.per_token // BLOCK_TOKENS * BLOCK_TOKENS


def deploy(name: str, file: ModelFile, options: ModelOptions, memory: int) -> Deployment:
    """Check a model, and settle the options that were left open."""
    model = Decoder(file)
    footprint = Footprint.of(file, model, options)
    most = footprint.tokens_in(memory)
    affordable = max(most // 2, BLOCK_TOKENS)
    context = options.ctx or min(model.trained_context, options.cache_tokens or affordable)
    cache = options.cache_tokens or max(context, min(affordable, _DEFAULT_CONTEXTS * context))
    if cache > most:
        way_out = f"lower --ctx and --cache-tokens to {most:,}" if most else "take a smaller model"
        raise file.error(
            f"needs {decimal(footprint.fixed + cache * footprint.per_token)} with a cache of "
            f"{cache:,} tokens, and {decimal(memory)} of memory is available ({way_out})"
        )
    kinds = tuple(dict.fromkeys(state.kind.name for state in model.states))
    threads = options.threads or available_cores()
    return Deployment(name, file, options, context, cache, threads, len(model.layers), kinds)


def capacity(deployment: Deployment, model: Decoder) -> Capacity:
    options = deployment.options
    blocks = {state.kind: blocks_for(deployment.cache_tokens) for state in model.states}
    return Capacity(deployment.context, _step_tokens(options), options.max_running, blocks)


def _step_tokens(options: ModelOptions) -> int:
    return options.chunk_tokens + options.max_running


def available_memory() -> int:
    memory = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or no limit
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        memory = min(memory, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return memory


def available_cores() -> int:
    """Physical cores: two threads on one would only compete for its vector units."""
    cores = psutil.cpu_count(logical=False) or 1
    with suppress(AttributeError):  # not on macOS
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores

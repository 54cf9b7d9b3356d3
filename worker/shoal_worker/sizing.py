"""What a model needs, what a device has, and the context and cache that follow from the two."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.filesize import decimal

from shoal_core.config import ModelOptions
from shoal_core.messages import Deployment, DeviceKind
from shoal_core.modelfile import ModelFile
from shoal_worker.backends.interface import Capacity, Model
from shoal_worker.cache.kinds import BLOCK_TOKENS, blocks_for
from shoal_worker.models.decoder import Decoder

_RUNTIME_BYTES = 450_000_000  # the interpreter, Ray's part and the compiler at work
_DEFAULT_CONTEXTS = 16
_GPU_DEFAULTS = {"chunk_tokens": 2048, "busy_chunk_tokens": 512}
_CGROUP = Path("/sys/fs/cgroup")  # a container's limits


@dataclass(frozen=True)
class Budget:
    """A device's memory, and what a model takes of it, in bytes."""

    device: DeviceKind
    name: str
    memory: int
    fixed: int
    per_token: int

    @property
    def tokens(self) -> int:
        """The largest cache that fits."""
        return max(self.memory - self.fixed, 0) // self.per_token // BLOCK_TOKENS * BLOCK_TOKENS

    def needed(self, cache_tokens: int) -> int:
        return self.fixed + cache_tokens * self.per_token


def host(file: ModelFile, options: ModelOptions) -> Budget:
    model = Decoder(file)
    layer = model.layers[0]
    row = 4 * layer.qkv.outputs + 2 * layer.gate_and_up.outputs  # bounds a layer's live floats
    floats = _step_tokens(options) * row + options.max_running * model.vocabulary
    fixed = file.size + _RUNTIME_BYTES + 4 * floats
    return Budget("cpu", "CPU", available_memory(), fixed, bytes_per_token(model))


def bytes_per_token(model: Model) -> int:
    return sum(state.block_bytes for state in model.states) // BLOCK_TOKENS


def tuned(options: ModelOptions, device: DeviceKind) -> ModelOptions:
    """With the device's own defaults for the options that nobody set."""
    defaults = _GPU_DEFAULTS if device == "cuda" else {}
    unset = defaults.keys() - options.model_fields_set
    return options.model_copy(update={name: defaults[name] for name in unset})


def deploy(name: str, file: ModelFile, options: ModelOptions, budget: Budget) -> Deployment:
    """Check a model, and settle the options that were left open."""
    model, most, on_gpu = Decoder(file), budget.tokens, budget.device == "cuda"
    # A host's memory is shared with the rest of the machine. A GPU is the worker's own.
    affordable = max(most * 9 // 10 if on_gpu else most // 2, BLOCK_TOKENS)
    contexts = max(_DEFAULT_CONTEXTS, options.max_running) if on_gpu else _DEFAULT_CONTEXTS
    context = options.ctx or min(model.trained_context, options.cache_tokens or affordable)
    cache = options.cache_tokens or max(context, min(affordable, contexts * context))
    if cache > most:
        available = f"is free on the {budget.name}" if on_gpu else "of memory is available"
        raise file.error(
            f"needs {decimal(budget.needed(cache))} with a cache of {cache:,} tokens, and "
            f"{decimal(budget.memory)} {available} ({_way_out(file, options, budget)})"
        )
    return Deployment(
        name,
        file,
        tuned(options, budget.device),
        context,
        cache,
        options.threads or available_cores(),
        len(model.layers),
        tuple(dict.fromkeys(state.kind.name for state in model.states)),
        budget.device,
        budget.name,
    )


def _way_out(file: ModelFile, options: ModelOptions, budget: Budget) -> str:
    if budget.tokens:
        ways = [f"lower --ctx and --cache-tokens to {budget.tokens:,}"]
    else:
        ways = ["take a smaller model"]
        if file.size + _RUNTIME_BYTES < budget.memory:  # then it is the buffers that do not fit
            ways.append("lower --ctx, --chunk-tokens and --max-running")
    return ", or ".join([*ways, "use --device cpu"] if options.device == "cuda" else ways)


def capacity(model: Model, options: ModelOptions, context: int, cache_tokens: int) -> Capacity:
    blocks = {state.kind: blocks_for(cache_tokens) for state in model.states}
    return Capacity(context, _step_tokens(options), options.max_running, blocks)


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

"""Hugging Face checkpoints to GGUF, without PyTorch and a few rows at a time."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, dequantize
from numpy.typing import NDArray
from rich.progress import Progress

from shoal.convert.architecture import Architecture, Weight
from shoal.convert.checkpoint import read_tensors
from shoal.convert.quants import Mix, encode, file_type, parse_quant
from shoal.convert.vocabulary import read_vocabulary
from shoal.convert.writer import PendingTensor, write_gguf
from shoal_core.errors import ModelError

_CHUNK = 1 << 18  # weights; small enough for a quantizer's passes to stay in the CPU's cache


def check(folder: Path, quant: str | None) -> None:
    """Refuse what cannot be converted, as far as that shows without the weights."""
    parse_quant(quant)
    read_vocabulary(folder, Architecture.read(folder).config)


def convert(
    folder: Path, output: Path, quant: str | None, progress: Progress | None = None
) -> None:
    """Write the model in `folder` as a GGUF file. With no `quant`, matrices keep their type."""
    quant = parse_quant(quant)
    architecture = Architecture.read(folder)
    vocabulary = read_vocabulary(folder, architecture.config)
    weights = architecture.weights(read_tensors(folder))
    metadata = {
        **architecture.metadata(),
        "general.file_type": file_type(quant or weights[0].source.type.name),
        "general.quantization_version": GGML_QUANT_VERSION,
        **vocabulary,
    }
    progress = progress or Progress(disable=True)
    task = progress.add_task("Converting", total=sum(weight.source.size for weight in weights))

    def pending(weight: Weight, pool: Executor) -> PendingTensor:
        source, config = weight.source, architecture.config
        mix = Mix(quant or source.type.name, config.num_hidden_layers, config.tie_word_embeddings)
        kind = mix.type_of(weight.name, source.shape)

        def chunks() -> Iterator[NDArray[np.uint8]]:
            yield from _recode(weight, kind, pool)
            progress.advance(task, source.size)

        return PendingTensor(weight.name, kind, source.shape, chunks())

    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        tensors = [pending(weight, pool) for weight in weights]
        write_gguf(output, metadata, [*architecture.derived_tensors(), *tensors])
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror}") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _recode(
    weight: Weight, kind: GGMLQuantizationType, pool: Executor
) -> Iterator[NDArray[np.uint8]]:
    source, order = weight.source, weight.row_order
    row_bytes = source.size // source.shape[0]
    group = len(order) * row_bytes  # a chunk holds whole groups of the rows that trade places
    step = group * max(1, _CHUNK // (len(order) * int(np.prod(source.shape[1:]))))

    def chunk(start: int) -> NDArray[np.uint8]:
        groups = source.read(start, start + step).reshape(-1, len(order), row_bytes)
        rows = groups[:, order].reshape(-1, row_bytes)
        return rows if kind == source.type else encode(dequantize(rows, source.type), kind)

    return pool.map(chunk, range(0, source.size, step))

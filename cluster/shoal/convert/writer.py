"""Write a GGUF file from a stream of chunks, so that it appears whole or not at all."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFWriter
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray


@dataclass(frozen=True)
class PendingTensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    chunks: Iterable[NDArray[np.uint8]]  # consumed only when the tensor's turn comes

    @property
    def size(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * block_bytes


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        _write_header(partial, metadata, tensors)
        with partial.open("ab") as file:
            file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
            for tensor in tensors:
                written = sum(file.write(chunk.tobytes()) for chunk in tensor.chunks)
                assert written == tensor.size, tensor.name
                file.write(bytes(-written % GGUF_DEFAULT_ALIGNMENT))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_header(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]
) -> None:
    with closing(GGUFWriter(path, metadata["general.architecture"])) as writer:
        for key, value in metadata.items():
            if key != "general.architecture" and value != []:
                # llama.cpp insists that counts and token ids are unsigned.
                kind = ValueType.UINT32 if type(value) is int else ValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for tensor in tensors:
            # Any dtype but uint8 tells the writer that the shape counts weights, not bytes.
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

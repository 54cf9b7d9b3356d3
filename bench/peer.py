"""llama.cpp through `llama-cpp-python`, called in this process with nothing around it."""

import time
from pathlib import Path

import llama_cpp
import numpy as np


class Peer:
    def __init__(self, path: Path, context: int, threads: int, flash_attention: bool) -> None:
        self._model = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            verbose=False,
        )

    @staticmethod
    def build() -> str:
        flags = llama_cpp.llama_print_system_info().decode().removeprefix("CPU : ")
        return f"llama-cpp-python {llama_cpp.__version__}: {flags.replace(' = 1 |', '').strip()}"

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        """When each greedy token was ready, in seconds from the start."""
        self._model.reset()
        start, times, tokens = time.perf_counter(), [], prompt
        for _ in range(count):
            self._model.eval(tokens)
            # Straight from the library's buffer: the package's own sampler would only slow it.
            row = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(row, (self._model.n_vocab(),)).argmax())]
            times.append(time.perf_counter() - start)
        return times

    def close(self) -> None:
        self._model.close()

"""Which device a model is to run on, and what it has room for there.

A GPU is examined in a process of its own, which is this module's. The caller's stays free of a
CUDA context, which would hold memory and break `fork`, and survives a driver that crashes.
"""

import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

from shoal_core.config import ModelOptions
from shoal_core.errors import DeviceError, ShoalError
from shoal_core.modelfile import ModelFile
from shoal_worker import sizing
from shoal_worker.backends import cuda

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 600
_DRIVER = Path("/dev/nvidiactl")


def choose(file: ModelFile, options: ModelOptions) -> sizing.Budget:
    """`auto` takes the GPU only if the model fits there and its kernels pass their check."""
    host = sizing.host(file, options)  # first, so that a bad file is not blamed on a GPU
    if options.device == "cpu":
        return host
    try:
        gpu = _survey(file, options)
        if options.device == "auto":
            sizing.deploy("", file, options, gpu)
        return gpu
    except ShoalError as error:
        if options.device == "cuda":
            raise DeviceError(f"cannot use a GPU: {error}") from None
        if cuda.installed() or _DRIVER.exists():
            log.warning("using the CPU, not a GPU: %s", error)
        return host


def _survey(file: ModelFile, options: ModelOptions) -> sizing.Budget:
    if obstacle := cuda.obstacle():
        raise DeviceError(obstacle)
    command, question = [sys.executable, "-P", "-m", __name__], pickle.dumps((file, options))
    try:
        child = subprocess.run(
            command, input=question, capture_output=True, timeout=_SURVEY_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the GPU gave no answer in {_SURVEY_SECONDS} s") from None
    if child.returncode:
        *_, last = ["", *child.stderr.decode(errors="replace").strip().splitlines()]
        raise DeviceError(f"its check ended with status {child.returncode}: {last}".rstrip(": "))
    answer: sizing.Budget | str = pickle.loads(child.stdout)
    if isinstance(answer, str):
        raise DeviceError(answer)
    return answer


def _main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints is no part of the answer
    from shoal_worker.backends.cuda.startup import survey

    with answers:
        try:
            pickle.dump(survey(*pickle.load(sys.stdin.buffer)), answers)
        except ShoalError as error:
            pickle.dump(str(error), answers)


if __name__ == "__main__":
    _main()

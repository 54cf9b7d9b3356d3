"""Which device a model is to run on, and what it has room for there.

A GPU is examined in a process of its own, which is this module's. The caller's stays free of a
CUDA context, which would hold memory and break `fork`, and survives a driver that crashes.
"""

import ctypes
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.progress import Progress

from shoal_core.config import ModelOptions
from shoal_core.errors import DeviceError, ModelError, ShoalError
from shoal_core.modelfile import ModelFile
from shoal_worker import sizing
from shoal_worker.backends import cuda

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 600
_USEFUL_CONTEXT = 4096  # for less, speed is no reason to leave a CPU that has more room
_PR_SET_PDEATHSIG = 1
_DRIVER = Path("/dev/nvidiactl")


def choose(file: ModelFile, options: ModelOptions, bars: Progress | None = None) -> sizing.Budget:
    """`auto` takes the GPU only if the model has room there and its kernels pass their check."""
    host = sizing.host(file, options)  # first, so that a bad file is not blamed on a GPU
    if options.device == "cpu":
        return host
    try:
        gpu = _survey(file, options, bars or Progress(disable=True))
        if options.device == "auto":
            _check_room(file, options, gpu, host)
        return gpu
    except ShoalError as error:
        if options.device == "cuda":
            raise DeviceError(f"cannot use a GPU: {error}") from None
        if cuda.installed() or _DRIVER.exists():
            log.warning("using the CPU, not a GPU: %s", error)
        return host


def _check_room(
    file: ModelFile, options: ModelOptions, gpu: sizing.Budget, host: sizing.Budget
) -> None:
    context = sizing.deploy("", file, options, gpu).context
    with suppress(ModelError):  # the host has no room at all
        if context < min(_USEFUL_CONTEXT, sizing.deploy("", file, options, host).context):
            raise DeviceError(
                f"the {gpu.name} has room for a context of only {context:,} tokens "
                "(--device cuda takes it even so)"
            )


def _survey(file: ModelFile, options: ModelOptions, bars: Progress) -> sizing.Budget:
    if obstacle := cuda.obstacle():
        raise DeviceError(obstacle)
    task = bars.add_task("GPU check", total=None)
    try:
        with tempfile.TemporaryDirectory() as scratch:  # the compiler's, however the child ends
            child = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=pickle.dumps((file, options)),
                env=os.environ | {"TMPDIR": scratch},
                capture_output=True,
                timeout=_SURVEY_SECONDS,
            )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the GPU gave no answer in {_SURVEY_SECONDS} s") from None
    finally:
        bars.remove_task(task)
    if child.returncode:
        *_, last = ["", *child.stderr.decode(errors="replace").strip().splitlines()]
        raise DeviceError(f"its check ended with status {child.returncode}: {last}".rstrip(": "))
    answer: sizing.Budget | str = pickle.loads(child.stdout)
    if isinstance(answer, str):
        raise DeviceError(answer)
    return answer


def _main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # it ends when its parent does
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

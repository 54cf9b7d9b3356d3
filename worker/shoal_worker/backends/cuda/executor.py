"""A plan on a device: its buffers allocated, its kernels loaded, and its calls ready to launch."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal_worker.backends.cuda import compiler
from shoal_worker.backends.cuda.device import Device
from shoal_worker.backends.cuda.plan import Buffer, Call, Part, Plan, Shape

_PIECE = 16 << 20  # bytes of a buffer's first contents that are copied at a time


class Executor:
    def __init__(self, plan: Plan, device: Device) -> None:
        self.device = device
        binaries = compiler.build(plan.variants, device.target)
        self._kernels = {variant: device.load(binary) for variant, binary in binaries.items()}
        self.arrays = {buffer: device.zeros(buffer.shape, buffer.dtype) for buffer in plan.buffers}
        sender = Sender(self, _PIECE)
        for buffer in plan.buffers:
            if buffer.contents:
                contents = np.ascontiguousarray(buffer.contents()).reshape(-1).view(np.uint8)
                for start in range(0, buffer.size, _PIECE):
                    sender.send(buffer, contents[start : start + _PIECE], start)
        device.mark()()

    def bind(self, calls: Iterable[Call]) -> Callable[[Shape], None]:
        """A way to launch those of the calls that a shape needs, in order."""
        bound = [
            (call, self._kernels[call.variant], tuple(map(self._scalar, call.arguments)))
            for call in calls
        ]

        def launch(shape: Shape) -> None:
            for call, kernel, arguments in bound:
                if (count := shape.rows(call.extent)) in call.counts:
                    kernel(
                        call.grid(shape),
                        (np.int32(count), *arguments) if call.counted else arguments,
                    )

        return launch

    def receiver(self, buffer: Buffer) -> Callable[[int], Callable[[], NDArray[Any]]]:
        """A way to ask for a buffer's first rows, and then to wait for them."""
        pinned = self.device.pinned(buffer.size)

        def ask(rows: int) -> Callable[[], NDArray[Any]]:
            part = pinned[: rows * buffer.size // buffer.shape[0]]
            self.device.download(part, self.arrays[buffer])
            arrived = self.device.mark()

            def wait() -> NDArray[Any]:
                arrived()
                return part.view(buffer.dtype).reshape(rows, *buffer.shape[1:]).copy()

            return wait

        return ask

    def _scalar(self, argument: Buffer | Part | int | float) -> np.generic:
        if isinstance(argument, int | float):
            return np.int32(argument) if isinstance(argument, int) else np.float32(argument)
        buffer, start = argument if isinstance(argument, Part) else (argument, 0)
        return np.uint64(self.arrays[buffer].data.ptr + start * buffer.dtype.itemsize)


class Sender:
    """Copies to the device. It waits only for its own last copy, whose pinned memory it reuses."""

    def __init__(self, executor: Executor, size: int) -> None:
        self._device, self._arrays = executor.device, executor.arrays
        self._pinned = self._device.pinned(size)
        self._sent: Callable[[], None] = lambda: None

    def send(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        self._sent()
        pinned = self._pinned[: values.nbytes]
        pinned[:] = values.reshape(-1).view(np.uint8)
        self._device.upload(self._arrays[buffer], start, pinned)
        self._sent = self._device.mark()

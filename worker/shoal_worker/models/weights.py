"""A model's tensors, taken one by one, so that a wrong shape or a leftover is refused by name."""

import numpy as np

from shoal_core.modelfile import ModelFile, Tensor
from shoal_worker.backends.interface import TENSOR_TYPES, Floats, Linear, Norm


class Weights:
    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._unused = set(file.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._file.tensors.get(name)
        if tensor is None:
            raise self._file.error(f"the tensor {name} is missing")
        if tensor.shape != shape:
            raise self._file.error(f"the tensor {name} has the shape {tensor.shape}, not {shape}")
        if tensor.type not in TENSOR_TYPES:
            known = ", ".join(kind.name for kind in sorted(TENSOR_TYPES))
            raise self._file.error(f"the tensor {name} is {tensor.type.name}; Shoal runs {known}")
        self._unused.discard(name)
        return tensor

    def vector(self, name: str, size: int) -> Floats:
        return self.take(name, size).floats()

    def norm(self, name: str, size: int, epsilon: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), epsilon)

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        """The named layers side by side, with whatever biases the file has for them."""
        weights = tuple(self.take(f"{name}.weight", size, inputs) for name, size in outputs.items())
        if not any(f"{name}.bias" in self for name in outputs):
            return Linear(weights)
        biases = [
            self.vector(f"{name}.bias", size) if f"{name}.bias" in self else np.zeros(size, "f4")
            for name, size in outputs.items()
        ]
        return Linear(weights, np.concatenate(biases))

    def finish(self) -> None:
        """A tensor that nothing reads stands for arithmetic that the model would silently lack."""
        if self._unused:
            name, architecture = min(self._unused), self._file.architecture
            raise self._file.error(f"the tensor {name} is no part of Shoal's {architecture} model")

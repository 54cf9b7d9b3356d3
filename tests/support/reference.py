"""The operations in plain NumPy and double precision: what every back end must compute.

`Reference` runs a whole sequence at once, with no cache, blocks or batching to get wrong.
"""

import numpy as np
from gguf import GGML_QUANT_SIZES


class Reference:
    def __init__(self, tokens, halves=False):
        """A back end that multiplies F16 `halves` is held to the exact product."""
        self.tokens, self._rounded = tokens, (lambda x, kind: x) if halves else rounded

    def embed(self, table):
        return table.floats()[self.tokens].astype(np.float64)

    def rms_norm(self, x, norm):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + norm.epsilon) * norm.weight

    def linear(self, x, layer, residual=None):
        products = [self._rounded(x, weight.type) @ weight.floats().T for weight in layer.weights]
        result = np.concatenate(products, -1)
        return sum((extra for extra in (layer.bias, residual) if extra is not None), result)

    def attention(self, qkv, layer):
        heads = qkv.reshape(len(qkv), -1, layer.head_size)
        q, k, v = np.split(heads, [layer.heads, layer.heads + layer.kv_heads], axis=1)
        if layer.query_norm:
            q, k = self.rms_norm(q, layer.query_norm), self.rms_norm(k, layer.key_norm)
        q, k = rotated(q, layer.rotation), rotated(k, layer.rotation)
        k, v = (x.astype(np.float16).repeat(layer.heads // layer.kv_heads, 1) for x in (k, v))
        scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * layer.scale
        scores[:, ~np.tri(len(qkv), dtype=bool)] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        attended = weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)
        return attended.transpose(1, 0, 2).reshape(len(qkv), -1)

    def swiglu(self, gate_and_up):
        gate, up = np.split(gate_and_up, 2, axis=-1)
        return gate * (1 + np.tanh(gate / 2)) / 2 * up

    def outputs(self, x):
        return x


def rounded(x, kind):
    """On a CPU, quantized weights meet activations of 8 bits, scaled in the weights' blocks."""
    block, _ = GGML_QUANT_SIZES[kind]
    if block == 1:
        return x
    blocks = x.astype(np.float32).reshape(len(x), -1, block)
    scales = np.abs(blocks).max(-1, keepdims=True).clip(1e-30) / np.float32(127)
    return (np.rint(blocks * (1 / scales)) * scales.astype(np.float64)).reshape(x.shape)


def rotated(x, rotation):
    pairs = np.arange(len(rotation.frequencies))
    real, imaginary = (
        (2 * pairs, 2 * pairs + 1) if rotation.adjacent else (pairs, pairs + len(pairs))
    )
    turn = rotation.magnitude * np.exp(1j * np.outer(np.arange(len(x)), rotation.frequencies))
    turned = (x[..., real] + 1j * x[..., imaginary]) * turn[:, None]
    result = x.copy()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result

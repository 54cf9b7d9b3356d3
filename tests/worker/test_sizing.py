import pytest

from shoal_core.config import ModelOptions
from shoal_core.errors import ModelError
from shoal_core.modelfile import ModelFile
from shoal_worker import sizing
from shoal_worker.models.decoder import Decoder

TOKEN = 4 * 2 * 2 * 64 * 2  # layers, keys and values, KV heads, head size, F16


def deploy(path, room_for, **options):
    file = ModelFile.open(path)
    memory = sizing.Footprint.of(file, Decoder(file), ModelOptions()).fixed + room_for * TOKEN
    plan = sizing.deploy("tiny", file, ModelOptions(**options), memory)
    return plan.context, plan.cache_tokens


@pytest.mark.parametrize(
    ("room_for", "options", "settled"),
    [
        (10**6, {}, (1024, 16 * 1024)),
        (8192, {}, (1024, 4096)),
        (1024, {}, (512, 512)),
        (1024, {"ctx": 1000}, (1000, 1000)),
        (10**6, {"cache_tokens": 100}, (100, 100)),
        (10**6, {"ctx": 4096, "cache_tokens": 4097}, (4096, 4097)),
    ],
)
def test_the_defaults_fit_the_memory(tiny, room_for, options, settled):
    assert deploy(tiny(), room_for, **options) == settled


def test_too_little_memory_names_the_file_the_figures_and_the_way_out(tiny):
    with pytest.raises(ModelError, match=r"llama.gguf: needs .* MB .*--cache-tokens to 512\)"):
        deploy(tiny(), 512, ctx=1024)
    with pytest.raises(ModelError, match="take a smaller model"):
        deploy(tiny(), -1000)


def test_the_buffers_of_a_larger_step_count(tiny):
    with pytest.raises(ModelError, match="take a smaller model"):
        deploy(tiny(), 1024, chunk_tokens=8192)

import pytest

from tests.support import tiny_models, vocabularies
from tests.support.engines import engine_for


@pytest.fixture
def model(tmp_path):
    return lambda spec: tiny_models.write(spec, tmp_path / "model.gguf", vocabularies.bpe())


@pytest.fixture
def unchecked_engine(monkeypatch):
    """A CUDA engine without its self-check, which takes the interpreter a minute."""
    from shoal_worker.backends.cuda import startup

    monkeypatch.setattr(startup, "self_check", lambda recording, device: None)
    return lambda path, **options: engine_for(path, "cuda", **options)

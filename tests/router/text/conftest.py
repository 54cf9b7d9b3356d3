import json
from pathlib import Path

import pytest

from shoal.sources import resolve
from shoal_core.modelfile import ModelFile
from tests.support.text import SMOLLM2


@pytest.fixture(scope="session")
def recorded():
    """llama.cpp's results, by the name of the vocabulary."""
    groups = json.loads((Path(__file__).parents[2] / "oracle/tokens.json").read_text())
    return {name: record for names, record in groups.items() for name in names.split()}


@pytest.fixture(scope="session")
def smollm2_file():
    return ModelFile.open(resolve(SMOLLM2))

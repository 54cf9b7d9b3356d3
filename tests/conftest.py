import functools
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from shoal import Cluster
from tests.support import backends, engines, tiny_models


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the CUDA tests, on a real GPU")
    parser.addoption("--slow-gpu", action="store_true", help="take few steps, for a sanitizer")


def pytest_configure(config):
    """The developer's own settings must not reach the servers and clients under test."""
    for name in [name for name in os.environ if name.startswith("SHOAL_")]:
        if name != "SHOAL_CACHE_DIR":
            del os.environ[name]
    os.environ["SHOAL_DEVICE"] = "cpu"
    if config.option.gpu:
        engines.DEVICE, config.option.markexpr = "cuda", "gpu"
    elif find_spec("triton"):
        from tests.support.gpu import stand_in

        stand_in.install()


def pytest_ignore_collect(collection_path, config):
    """A GPU's machine need not have what the router does, nor any other machine Triton."""
    if config.option.gpu and collection_path.parent == Path(__file__).parent:
        return collection_path.name != "worker" or None
    return (collection_path.name == "cuda" and not find_spec("triton")) or None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        real = metafunc.config.option.gpu
        marks = pytest.mark.gpu, pytest.mark.interpreted
        cuda = (
            [pytest.param(backends.cuda(metafunc.config), marks=marks)]
            if find_spec("triton")
            else []
        )
        metafunc.parametrize(
            "backend", ([] if real else backends.cpus()) + cuda, ids=lambda b: b.name
        )


@pytest.fixture(autouse=True)
def gpu(request):
    """The state of CuPy's stand-in, as new. None on a real GPU."""
    if find_spec("triton") and not request.config.option.gpu:
        from tests.support.gpu import stand_in

        return stand_in.reset()
    return None


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a generated model, by its name in `tiny_models.MODELS`."""
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name="llama": tiny_models.build(name, folder))


@pytest.fixture(scope="session")
def isolated_run(tiny):
    """What a cluster did in a network namespace that has only loopback; None without namespaces."""
    isolate = ["unshare", "--map-root-user", "--net"]
    try:
        subprocess.run([*isolate, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    command = [*isolate, sys.executable, "-m", "tests.support.isolated", tiny()]
    root = Path(__file__).parent.parent
    return json.loads(subprocess.check_output(command, cwd=root, timeout=300))


@pytest.fixture(scope="session")
def ray_is_contained(isolated_run):
    """Ray starts on the real network only after it has behaved where it can reach nothing."""
    assert isolated_run is None or not (isolated_run["unroutable"] or isolated_run["exposed"])


@pytest.fixture(scope="session")
def cluster(tiny, ray_is_contained):
    """One real cluster, for the many tests that leave it as they found it."""
    with Cluster(tiny(), alias="tiny", ctx=512, cache_tokens=1024, progress=False) as running:
        yield running

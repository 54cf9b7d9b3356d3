"""Allocation, launches and graphs, against the stand-in for CuPy, with real cubins and no results.

The stand-in checks each launch against its cubin's own signature, and each pointer against the
allocations.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from importlib.metadata import packages_distributions

import pytest

from shoal_core.errors import DeviceError
from shoal_core.messages import Sampling, Submit
from shoal_worker.backends.cuda import startup
from tests.support.engines import run
from tests.support.gpu import stand_in


@pytest.fixture
def load(gpu, tiny, unchecked_engine):
    gpu.computes = False
    return lambda **options: unchecked_engine(tiny("llama-q4_k_m"), **options)


def requests(count, tokens, **settings):
    return [Submit(id, [id + 1] * 3, tokens, Sampling(**settings)) for id in range(count)]


def logged(gpu, what):
    return [details for kind, details in gpu.log if kind == what]


def test_every_kernel_of_a_model_is_launched_as_its_cubin_expects(gpu, load):
    gpu.compiles = True
    engine = load()
    for size in 1, 20, 40, 100, 400:
        run(engine, [Submit(0, [size] * size, 2, Sampling(top_logprobs=1, logit_bias={1: 1}))])
    for count in 20, 64:
        run(engine, requests(count, 2))
    launched = {*logged(gpu, "launch"), *(each for graph in logged(gpu, "graph") for each in graph)}
    assert launched == engine.program.recording.plan.variants.keys()


def test_memory_is_taken_once_and_as_planned(gpu, load):
    engine = load()
    taken, planned = sum(logged(gpu, "allocate")), engine.program.recording.plan.size
    assert 0.8 * planned < taken <= planned
    gpu.log.clear()
    run(engine, requests(9, 40, top_logprobs=5, repeat_penalty=1.1))
    assert not logged(gpu, "allocate")


@pytest.mark.parametrize(("count", "tile"), [(1, 16), (16, 16), (17, 32), (33, 64), (70, 128)])
def test_a_decode_step_is_one_graph_and_only_tokens_come_back(gpu, load, count, tile):
    engine = load(max_running=70)
    for request in requests(count, 9):
        engine.obey(request)
    engine.step()
    gpu.log.clear()
    engine.step()
    (graph,) = logged(gpu, "graph")
    assert {dict(each.constants).get("TOKENS") for each in graph} == {None, tile}
    assert [each.kernel.__name__ for each in logged(gpu, "launch")] == ["enlist", "choose"]
    assert logged(gpu, "download") == [count * 512]


def test_the_device_has_the_next_step_before_the_host_waits_for_this_one(gpu, load):
    engine = load()
    engine.obey(*requests(1, 9))
    for _ in range(8):
        engine.step()
        waiting = engine.program.executor.device.stream.queue
        names = Counter(each.args[0].kernel.__name__ for each in waiting if hasattr(each, "args"))
        assert (names["embed"], names["attend"], names["choose"]) == (1, 4, 0)


def test_a_fault_of_the_device_is_not_taken_for_a_bad_request(gpu, load):
    engine = load()
    gpu.error = stand_in.CUDARuntimeError(700)
    with pytest.raises(DeviceError, match="CUDA reports cudaErrorIllegalAddress"):
        run(engine, requests(2, 2))


def test_a_gpu_before_ampere_is_refused(gpu, load):
    gpu.capability = 75
    with pytest.raises(DeviceError, match="Stand-in GPU is sm_75; Shoal needs sm_80"):
        load()


def test_a_new_worker_waits_for_the_memory_of_the_old_one(gpu, load, monkeypatch):
    gpu.memory = 1 << 20
    monkeypatch.setattr(startup.time, "sleep", lambda seconds: setattr(gpu, "memory", 8 << 30))
    assert load().program.name == "cuda/sm_90"


def test_memory_that_was_taken_meanwhile_is_refused_before_loading(gpu, load, monkeypatch):
    gpu.memory = 1 << 20
    monkeypatch.setattr(startup, "_PATIENCE_SECONDS", 0)
    with pytest.raises(
        DeviceError, match=r"need .* MB, and the Stand-in GPU now has .* free \(stop"
    ):
        load()
    assert not logged(gpu, "allocate")


_ASK_CUPY = """
import json, sys, cupy, cupy.cuda.function
from cupy import cuda
def find(path):
    first, *rest = path.split(".")
    found = cuda.function.Module if first == "Module" else getattr(cuda, first)
    for name in rest:
        found = getattr(found, name)
    return found if isinstance(found, int) else found.__doc__ or ""
print(json.dumps({path: find(path) for path in sys.argv[1:]}))
"""


@pytest.mark.skipif(
    "cupy" not in packages_distributions(), reason="the cuda extra is not installed"
)
def test_the_stand_in_offers_nothing_that_cupy_does_not():
    offered = {}
    for name, owner in (vars(stand_in.cuda) | {"Graph": stand_in.Graph}).items():
        owner = stand_in.Module if name == "function" else owner
        members = {key: each for key, each in vars(owner).items() if not key.startswith("_")}
        prefix = "Module" if name == "function" else name
        offered |= {prefix: owner} | {f"{prefix}.{key}": each for key, each in members.items()}
    real = json.loads(subprocess.check_output([sys.executable, "-c", _ASK_CUPY, *offered]))
    for path, ours in offered.items():
        if isinstance(ours, int):
            assert real[path] == ours
        elif "." in path and hasattr(ours, "__code__"):  # Cython puts the signature in the doc
            names = ours.__code__.co_varnames[: ours.__code__.co_argcount]
            theirs = re.findall(r"(\w+)(?:=\w+)?[,)]", real[path].partition("\n")[0])
            assert list(names) == theirs[: len(names)], path

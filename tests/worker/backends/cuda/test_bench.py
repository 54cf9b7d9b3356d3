"""A rehearsal of `bench.gpu`, so that it works on the day when there is a GPU."""

import subprocess
import sys

from bench.gpu import __main__ as command
from bench.gpu import speed
from tests.support.tiny_models import SMALLEST


def test_the_benchmark_reports_every_workload(gpu, unchecked_engine, tmp_path, capsys, monkeypatch):
    gpu.computes = False
    monkeypatch.setattr(speed, "find_spec", lambda name: None)
    monkeypatch.setattr(speed, "ROUNDS", 1)
    speed.measure(SMALLEST, 300, tmp_path, copied=1000)
    report = capsys.readouterr().out
    assert all(f"| {workload.name} | " in report for workload in speed.WORKLOADS)
    assert report.count("attend: 1 x") == len(speed.WORKLOADS)


def test_its_tests_are_found_without_ray_or_the_cpu_compiler():
    absent = "import sys; sys.modules.update(ray=None, numba=None, llvmlite=None, fastapi=None)"
    cupy = "from tests.support.gpu import stand_in; stand_in.install()"  # the extra may be absent
    collect = "import pytest; sys.exit(pytest.main(['--gpu', '--collect-only', '-q']))"
    code = f"{absent}; {cupy}; {collect}"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=command.ROOT, text=True)
    for name in "test_operations", "test_sampler", "test_invariance", "test_agreement":
        assert f"{name}.py::" in found
    assert "SmolLM2" not in found


def test_its_stages_end_within_eight_minutes_whatever_happens():
    assert sum(seconds for _, seconds in command.STAGES.values()) < 480
    assert (
        command.run([sys.executable, "-c", "import time; time.sleep(60)"], 0.2) == "ran out of time"
    )
    assert command.run(["no-such-program"], 1) == "no-such-program is not installed"
    assert command.run([sys.executable, "-c", "raise SystemExit(1)"], 60) == "failed"

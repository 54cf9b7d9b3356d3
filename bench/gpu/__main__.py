"""All that a GPU is needed for: the tests, a compute-sanitizer pass, and the benchmark.

    uv run --extra cuda python -m bench.gpu

It needs no Ray and no download. A stage that fails or overruns does not stop the next.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
SANITIZER = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", "--print-limit=10"]
# Python takes a while to its first CUDA call, and raises the errors of calls itself.
SANITIZER += ["--launch-timeout=0", "--report-api-errors=no"]
# Each with its seconds, which come to under eight minutes. The tests compile for the other two.
STAGES = {
    "tests": ([*PYTEST, f"--numprocesses={min(os.cpu_count() or 1, 12)}"], 200),
    "sanitizer": ([*SANITIZER, *PYTEST, "--slow-gpu", "tests/worker/backends"], 100),
    "speed": ([sys.executable, "-m", "bench.gpu.speed"], 170),
}


def run(command: list[str], seconds: float) -> str:
    sources = [str(ROOT / folder) for folder in ("cluster", "router", "worker")]
    paths = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    try:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    except FileNotFoundError:
        return f"{command[0]} is not installed"
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=STAGES, action="append", help="this stage, with no limit")
    chosen = parser.parse_args().only
    outcomes = {}
    for name in chosen or STAGES:
        command, seconds = STAGES[name]
        began = time.monotonic()
        outcomes[name] = run(command, 86_400 if chosen else seconds), time.monotonic() - began
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name}: {outcome} ({seconds:.0f} s)")
    sys.exit(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    main()

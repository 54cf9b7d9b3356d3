"""The process that holds an embedded Ray cluster. `Cluster` starts it, and it ends with its parent.

It is a process of its own so that Ray, and the settings that keep Ray off the network, never
touch the caller's environment, signal handlers, or a Ray session that the caller may have.
"""

import logging
import os
import secrets
import shutil
import site
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from shoal_core.messages import Refused
from shoal_core.paths import cache_dir

HOME_PREFIX = "shoal-home-"
_SAFE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the one switch that binds every port to loopback
}
_TUNED = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` makes Ray copy the working directory
    "RAY_worker_niceness": "0",
    "RAY_timeout_ms_task_wait_for_death_info": "0",
    "RAY_kill_worker_timeout_milliseconds": "500",  # a frozen worker's memory is needed again
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill a worker for other programs' memory
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "AUTOSCALER_METRIC_PORT": "0",  # any, in place of one that a second cluster would want too
    "OPENBLAS_NUM_THREADS": "1",
}


def prepare(home: Path) -> dict[str, str]:
    """Furnish a private home folder, and return the environment that Ray may start in."""
    # Without this file, Ray asks the cloud providers' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    withheld = ("RAY_", "SHOAL_", "HF_TOKEN")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(withheld)}
    return {
        **inherited,
        **_SAFE,
        **_TUNED,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "HOME": str(home),
        # These two would otherwise follow HOME.
        "SHOAL_CACHE_DIR": str(cache_dir()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def main(parent: Connection, home: Path, gpus: int) -> None:
    prepared = all(os.environ.get(name) == value for name, value in _SAFE.items())
    if not (prepared and home == Path.home() and home.name.startswith(HOME_PREFIX)):
        raise SystemExit("this module is started by shoal.Cluster, in an environment of its making")
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=2,  # Ray starts a process for each in advance: the router's and the worker's
            num_gpus=gpus,
            resources={"TPU": 0},
            object_store_memory=100 << 20,
            logging_level=logging.ERROR,
            _temp_dir=str(home),
        )
        _serve(parent)
    except (EOFError, ConnectionError):
        pass  # the parent went away
    finally:
        ray.shutdown()
        shutil.rmtree(home, ignore_errors=True)


def _serve(parent: Connection) -> None:
    import ray

    from shoal_router.actor import RouterActor
    from shoal_worker.actor import WorkerActor

    router: Any = ray.remote(RouterActor).options(num_cpus=0).remote()
    worker_class = ray.remote(WorkerActor)
    news = router.serve.remote(*parent.recv(), worker_class)

    def relay() -> None:
        with suppress(OSError):
            try:
                for reference in news:
                    parent.send(ray.get(reference))
            except ray.exceptions.RayActorError:
                parent.send(Refused("the router has died"))
            except ray.exceptions.RayError as error:
                parent.send(Refused(f"the router has failed: {error}"))

    threading.Thread(target=relay, daemon=True).start()
    parent.poll(None)  # nothing more is sent: this is the end of the connection
    with suppress(ray.exceptions.RayError):
        ray.get(router.stop.remote(), timeout=3)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]))

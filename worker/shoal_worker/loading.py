"""Put an engine together from a deployment."""

from collections.abc import Callable

from shoal_core.messages import Deployment
from shoal_worker import sizing
from shoal_worker.cache.paged import PagedCache
from shoal_worker.engine import Engine
from shoal_worker.models.decoder import Decoder
from shoal_worker.scheduler import Scheduler


def load_engine(deployment: Deployment, on_progress: Callable[[float], None]) -> Engine:
    # Here, so that a process which only names the worker's class does not start a compiler.
    from shoal_worker.backends.cpu.program import CpuProgram

    model, loaded, total = Decoder(deployment.file), 0, deployment.file.size

    def on_load(size: int) -> None:
        nonlocal loaded
        loaded += size
        on_progress(loaded / total)

    capacity = sizing.capacity(deployment, model)
    program = CpuProgram(model, capacity, deployment.threads, on_load)
    return Engine(program, Scheduler(PagedCache(capacity.blocks), deployment.options))

"""The router as Ray sees it, and its workers as it sees them through Ray."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from shoal_core.config import ServerOptions
from shoal_core.errors import ShoalError
from shoal_core.messages import Command, Deployment, Listening, Loading, Message, Refused
from shoal_router.replica import WorkerLostError
from shoal_router.server import Server

_PROGRESS_SECONDS = 0.1


class RouterActor:
    _server: Server | None = None

    async def serve(
        self, deployment: Deployment, options: ServerOptions, worker_class: Any
    ) -> AsyncIterator[Loading | Listening | Refused]:
        """Report the start-up, and after it only a failure. `worker_class` is a Ray actor class."""
        try:
            server = Server(deployment, options, lambda: _RayWorker(worker_class, deployment))
            self._server = server
            while server.service.state != "ready" and not server.running.done():
                yield Loading(server.service.replica.progress)
                await asyncio.wait([server.running], timeout=_PROGRESS_SECONDS)
            if worker := server.service.replica.worker:
                yield Listening(server.port, worker.backend)
            await asyncio.wait([server.running])
            if not server.running.cancelled():
                server.running.result()
        except ShoalError as error:
            yield Refused(str(error))

    async def stop(self) -> None:
        if self._server:
            await self._server.stop()


class _RayWorker:
    def __init__(self, worker_class: Any, deployment: Deployment) -> None:
        needs = {"num_cpus": 0, "num_gpus": int(deployment.device == "cuda")}
        self._actor = worker_class.options(**needs, max_concurrency=2).remote(deployment)

    async def messages(self) -> AsyncIterator[Message]:
        with _loss_noticed():
            async for reference in self._actor.messages.remote():
                yield await reference

    async def send(self, commands: list[Command]) -> None:
        with _loss_noticed():
            await self._actor.send.remote(commands)

    def kill(self) -> None:
        ray.kill(self._actor)


@contextmanager
def _loss_noticed() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise WorkerLostError(str(error)) from error

"""The worker as Ray sees it: a thin wrapper around the loop."""

import functools
from collections.abc import Iterator

import ray

from shoal_core.messages import Command, Deployment, Message
from shoal_worker.loading import load_engine
from shoal_worker.loop import Loop


class WorkerActor:
    """It needs two threads: `messages` runs for as long as the worker lives."""

    def __init__(self, deployment: Deployment) -> None:
        node = ray.get_runtime_context().get_node_id()
        self._loop = Loop(functools.partial(load_engine, deployment), node)

    def messages(self) -> Iterator[Message]:
        yield from self._loop.messages()

    def send(self, commands: list[Command]) -> None:
        self._loop.send(commands)

"""Recovery, with workers whose every message the test writes."""

import asyncio

import pytest

from shoal_core.errors import ModelError
from shoal_core.messages import Cancel, Emitted, Load, Ready, Refused, Report, Submit, Token
from shoal_router.metrics import Metrics
from shoal_router.replica import Replica
from tests.support.engines import deployment


class Scripted:
    def __init__(self, refusal=None):
        self.said, self.heard = asyncio.Queue(), asyncio.Queue()
        self.said.put_nowait(Refused(refusal) if refusal else Ready(1, "here", "scripted"))

    async def messages(self):
        while message := await self.said.get():
            yield message

    async def send(self, commands):
        self.heard.put_nowait(commands)

    def kill(self):
        self.said.put_nowait(None)

    def emit(self, id, *indices):
        self.said.put_nowait(Report([Emitted(id, i, Token(100 + i)) for i in indices], Load()))


async def after_two_losses(path, count, deliver, **options):
    workers = [Scripted() for _ in range(3)]
    replica = Replica(deployment(path, **options), iter(workers).__next__, Metrics("tiny"))
    for id in range(count):
        replica.submit(Submit(id, [1], 50), deliver)
    running = asyncio.create_task(replica.run())
    for worker in workers[:2]:
        assert len(await worker.heard.get()) == count
        worker.kill()
    return replica, workers[2], running


def test_a_token_that_crosses_a_resubmission_is_delivered_once(tiny):
    async def scenario():
        delivered = asyncio.Queue()
        replica, worker, _ = await after_two_losses(tiny(), 2, delivered.put_nowait)
        assert [command.id for command in await worker.heard.get()] == [0]
        worker.emit(0, 0)
        assert await worker.heard.get() == [Cancel(0), Submit(1, [1], 50, emitted=[])]
        replica.cancel(1)
        assert await worker.heard.get() == [Cancel(1), Submit(0, [1], 50, emitted=[100])]
        worker.emit(0, 1, 2)  # from before the cancellation
        worker.emit(0, 1, 2, 3)
        return [(await delivered.get()).token.id for _ in range(4)]

    assert asyncio.run(scenario()) == [100, 101, 102, 103]


def test_sequences_that_only_waited_are_not_suspected(tiny):
    async def scenario():
        _, worker, _ = await after_two_losses(tiny(), 10, lambda event: None, max_running=1)
        await worker.heard.get()
        worker.emit(0, 0)
        return [command.id for command in await worker.heard.get()]

    assert asyncio.run(scenario()) == list(range(1, 10))


def test_a_replacement_that_cannot_load_gets_three_tries(tiny, monkeypatch):
    monkeypatch.setattr("shoal_router.replica._RETRY_SECONDS", 0)

    async def scenario():
        workers = [Scripted(each) for each in (None, "busy", "busy", None, "busy", "busy", "gone")]
        replica = Replica(deployment(tiny()), iter(workers).__next__, Metrics("tiny"))
        replica.submit(Submit(0, [1], 50), lambda event: None)
        running = asyncio.create_task(replica.run())
        for worker in workers[0], workers[3]:
            assert [command.id for command in await worker.heard.get()] == [0]
            worker.kill()
        await running

    with pytest.raises(ModelError, match="gone"):
        asyncio.run(scenario())

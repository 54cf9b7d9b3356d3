"""The real server and engine in this process, so that a test can hold a step or break it."""

import asyncio
import queue
import threading
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from shoal_core.config import ServerOptions
from shoal_router.replica import WorkerLostError
from shoal_router.server import Server
from shoal_worker.loading import load_engine
from shoal_worker.loop import Loop
from tests.support.engines import deployment


class Crash(BaseException):
    """Raised in a step, it stands for the death of the worker's process."""


class Steps:
    """Stands between the engine and its program. `hook(spans, run)` decides what a step does."""

    def __init__(self):
        self.hook = lambda spans, run: run(spans)
        self.loading = threading.Event()
        self.loading.set()
        self._held, self._permits = queue.SimpleQueue(), threading.Semaphore(0)

    def hold(self):
        """From now on each step waits for `allow`."""

        def hook(spans, run):
            self._held.put(spans)
            assert self._permits.acquire(timeout=30)
            return run(spans)

        self.hook = hook

    def next_held(self):
        return self._held.get(timeout=30)

    def allow(self):
        self._permits.release()

    def release(self):
        self.hook = lambda spans, run: run(spans)
        self.allow()


class LocalWorker:
    def __init__(self, plan, steps):
        self.lost = False

        def load(on_progress):
            steps.loading.wait()
            engine = load_engine(plan, on_progress)

            def run(spans, start=engine.program.run):
                """The result is the rows of logits themselves, for a hook to spoil."""
                start(spans)
                return engine.program._logits[: sum(span.wants_logits for span in spans)]

            def hooked(spans):
                try:
                    return steps.hook(spans, run)
                except Crash:
                    self.lost = True
                    return run(spans)

            engine.program.run = hooked
            return engine

        self.loop = Loop(load, "here")

    async def messages(self):
        messages = self.loop.messages()
        while message := await asyncio.to_thread(next, messages, None):
            if self.lost:
                raise WorkerLostError
            yield message

    async def send(self, commands):
        self.loop.send(commands)

    def kill(self):
        self.loop.close()


@contextmanager
def serving(path, steps=None, ready=True, **options):
    """Yields an HTTP client for the server."""
    for_server = {name: options.pop(name) for name in ServerOptions.model_fields if name in options}
    plan, steps, loop = deployment(path, **options), steps or Steps(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def start():
        return Server(plan, ServerOptions(port=0, **for_server), lambda: LocalWorker(plan, steps))

    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        with http_client(f"http://127.0.0.1:{server.port}") as http:
            if ready:
                until(lambda: http.get("/health").is_success)
            yield http
    finally:
        steps.release()
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def http_client(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False)


def until(condition, seconds=90):
    """For state in another process or behind HTTP, which offers no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def metric(http, name, **labels):
    (value,) = (
        sample.value
        for sample in samples(http)
        if sample.name == f"shoal_{name}" and labels.items() <= sample.labels.items()
    )
    return value

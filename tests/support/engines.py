"""Engines for tests, and a way to run requests through one."""

from collections import defaultdict

from shoal_core.config import ModelOptions
from shoal_core.messages import Emitted
from shoal_core.modelfile import ModelFile
from shoal_worker import sizing
from shoal_worker.loading import load_engine


def deployment(path, **options):
    settings = ModelOptions(**{"ctx": 1024, "cache_tokens": 4096, "threads": 2} | options)
    return sizing.deploy("tiny", ModelFile.open(path), settings, memory=8 << 30)


def engine_for(path, **options):
    return load_engine(deployment(path, **options), lambda done: None)


def run(engine, requests):
    """Every event, up to the end of the last request."""
    for request in requests:
        engine.obey(request)
    events = []
    while not engine.scheduler.idle:
        events += engine.step()
    return events


def tokens_by_id(events):
    tokens = defaultdict(list)
    for event in events:
        if isinstance(event, Emitted):
            tokens[event.id].append(event.token)
    return dict(tokens)


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]

"""Engines for tests, and a way to run requests through one."""

from collections import defaultdict
from dataclasses import replace

from shoal_core.config import ModelOptions
from shoal_core.messages import Emitted
from shoal_core.modelfile import ModelFile
from shoal_worker import sizing
from shoal_worker.loading import load_engine

DEVICE = "cpu"  # `pytest --gpu` changes it


def deployment(path, device=None, **options):
    settings = ModelOptions(**{"ctx": 1024, "cache_tokens": 4096, "threads": 2} | options)
    file = ModelFile.open(path)
    budget = replace(sizing.host(file, settings), device=device or DEVICE, memory=64 << 30)
    return sizing.deploy("tiny", file, settings, budget)


def engine_for(path, device=None, **options):
    return load_engine(deployment(path, device, **options), lambda done: None)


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

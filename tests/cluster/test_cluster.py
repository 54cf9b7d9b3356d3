"""The embedded cluster on real Ray."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from shoal import Cluster, ShoalError
from tests.support.commands import alive
from tests.support.serving import http_client, metric, until


def test_every_socket_is_on_loopback_and_nothing_else_is_contacted(isolated_run):
    if isolated_run is None:
        pytest.skip("this machine offers no network namespaces")
    assert isolated_run["noticed"], "the counter of unroutable packets does not work here"
    assert (isolated_run["tokens"], isolated_run["unroutable"], isolated_run["exposed"]) == (
        4,
        0,
        [],
    )
    assert isolated_run["listeners"] > 1


def test_the_callers_process_is_left_as_it_was(tiny, ray_is_contained):
    environment, children = dict(os.environ), psutil.Process().children(recursive=True)
    with Cluster(tiny(), progress=False, api_key="sesame") as cluster, cluster.client() as client:
        assert client.generate("a", max_tokens=1).usage.completion_tokens == 1
        started = set(psutil.Process().children(recursive=True)) - set(children)
        for process in started:
            assert "sesame" not in f"{process.cmdline()} {process.environ()}"
    assert started
    assert not alive(started)
    assert dict(os.environ) == environment
    assert "ray" not in sys.modules


def test_a_stream_outlives_a_killed_and_then_a_frozen_worker(tiny, ray_is_contained):
    options = {"max_tokens": 6000, "ignore_eos": True, "seed": 5, "frequency_penalty": 0.1}
    with (
        Cluster(tiny(), progress=False, ctx=8192, hang_seconds=4) as cluster,
        cluster.client() as client,
        http_client(cluster.url) as http,
    ):
        undisturbed, tokens = client.generate("Once", **options).token_ids, []
        blows = {100: signal.SIGKILL, 2000: signal.SIGSTOP}
        for chunk in client.stream("Once", **options):
            tokens += chunk.token_ids
            if blow := blows.get(len(tokens)):
                victim = psutil.Process(http.get("/v1/cluster").json()["workers"][0]["pid"])
                victim.send_signal(blow)
                until(lambda: http.get("/health").status_code == 503)
        assert tokens == undisturbed
        until(lambda: not alive([victim]), seconds=3)
        for reason in ("worker_died", "worker_hung"):
            assert metric(http, "decode_failures_total", reason=reason) == 1
        until(lambda: http.get("/health").is_success)


def test_a_port_in_use_is_one_clear_line(tiny, ray_is_contained):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ShoalError, match=r"^cannot listen on 127.0.0.1:\d+: Address already in use"),
    ):
        Cluster(tiny(), progress=False, port=taken.getsockname()[1]).start()


FORKING = """
import os, signal, sys, shoal
cluster = shoal.Cluster(sys.argv[1], progress=False).start()
if not os.fork():
    sys.exit()
os.wait()
tokens = cluster.client().generate("a", max_tokens=2, ignore_eos=True).token_ids
if not os.fork():
    os.read(0, 1)
    os._exit(0)
print(len(tokens), flush=True)
signal.pause()
"""


def test_a_forked_child_neither_ends_the_cluster_nor_keeps_it_alive(tiny, ray_is_contained):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKING, tiny()], **pipes) as script:
        try:
            assert script.stdout.readline() == b"2\n"
            head, child = sorted(
                psutil.Process(script.pid).children(), key=psutil.Process.create_time
            )
        finally:
            script.kill()
        until(lambda: not alive([head]), seconds=30)
        assert alive([child])

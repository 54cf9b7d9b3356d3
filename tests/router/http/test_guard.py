import socket

import pytest

from tests.support.serving import Steps, metric, serving, until

REQUEST = {"prompt": "Hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def keyless(tiny):
    with serving(tiny(), max_body_bytes=1000) as http:
        yield http


@pytest.fixture(scope="module")
def keyed(tiny):
    with serving(tiny(), api_key="sesame") as http:
        yield http


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "localhost.rebound.example:8080"},
        {"Host": "[::1"},
    ],
)
def test_a_web_page_cannot_drive_the_keyless_server(keyless, headers):
    assert keyless.post("/v1/completions", json=REQUEST, headers=headers).status_code == 403
    preflight = keyless.options("/v1/completions", headers=headers)
    assert "access-control-allow-origin" not in preflight.headers


@pytest.mark.parametrize("host", ["localhost:8080", "LOCALHOST", "127.0.0.1:9", "[::1]:8080"])
def test_loopback_by_any_name_is_served(keyless, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert keyless.post("/v1/completions", json=REQUEST, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer sesam"}, 401),
        ({"Authorization": "Bearer sésame".encode("latin-1")}, 401),
        ({"Authorization": "Basic sesame"}, 401),
        ({"Authorization": "bearer sesame"}, 200),
        ({"X-Api-Key": "sesame", "Host": "shoal.example"}, 200),
    ],
)
def test_the_key_guards_every_route_but_health(keyed, headers, status):
    assert keyed.post("/v1/completions", json=REQUEST, headers=headers).status_code == status
    for route in ("/metrics", "/v1/models", "/v1/cluster"):
        assert keyed.get(route, headers=headers).status_code == status
    assert keyed.get("/health", headers=headers).status_code == 200


def test_an_oversized_body_is_refused_before_it_is_sent(keyless):
    with socket.create_connection(("127.0.0.1", keyless.base_url.port), timeout=30) as raw:
        raw.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1001\r\n\r\n"
        )
        assert raw.recv(100).startswith(b"HTTP/1.1 413")


def test_an_oversized_body_of_unstated_length_is_refused(keyless):
    response = keyless.post("/v1/completions", content=iter([b" " * 600] * 2))
    assert response.status_code == 413
    assert "1,000 bytes" in response.json()["error"]["message"]


def test_an_unknown_route_gets_an_error_in_the_usual_shape(keyless):
    assert keyless.get("/docs").json()["error"]["message"] == "Not Found"
    assert keyless.get("/v1/completions").status_code == 405


def test_until_the_model_is_loaded_there_is_503_and_every_series(tiny):
    steps = Steps()
    steps.loading.clear()
    with serving(tiny(), steps, ready=False) as http:
        assert http.get("/health").status_code == 503
        assert http.post("/v1/completions", json=REQUEST).status_code == 503
        assert metric(http, "kv_cache_occupancy_ratio", model="tiny", kind="full") == 0
        for name in ("context_shifts_total", "requests_running", "requests_waiting"):
            assert metric(http, name) == 0
        for reason in (
            "worker_died",
            "worker_hung",
            "non_finite",
            "out_of_memory",
            "backend_error",
        ):
            assert metric(http, "decode_failures_total", reason=reason) == 0
        steps.loading.set()
        until(lambda: http.get("/health").is_success)

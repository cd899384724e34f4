"""The requests that a web page can make a browser send."""

import asyncio

import pytest
from fastapi import FastAPI

from jaxir import JaxirError
from jaxir.serve.access import guard
from jaxir.serve.settings import Access

APP, EVIL = "https://app.example", "https://evil.example"


def ask(headers, method="POST", address="127.0.0.1", key=None, origins=(), hosts=()):
    """The status and the headers of the reply."""
    app, sent = FastAPI(), []
    app.post("/route")(lambda: None)
    guard(app, Access.parse(address, key, list(origins), list(hosts)), on_loopback=address != "0.0.0.0")
    given = [
        (name.encode(), value.encode()) for name, value in ({"host": "127.0.0.1:8000"} | headers).items()
    ]

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": method, "path": "/route", "query_string": b"", "headers": given}
    asyncio.run(app(scope, receive, send))
    return sent[0]["status"], {name.decode(): value.decode() for name, value in sent[0]["headers"]}


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:80", "127.0.0.1:9", "127.8.8.8", "[::1]:8000", "app.localhost:8000"]
)
def test_this_machines_names_are_admitted(host):
    assert ask({"host": host})[0] == ask({"host": host, "origin": f"http://{host}"})[0] == 200


@pytest.mark.parametrize(
    "host",
    [
        *("evil.example:8000", "localhost.evil.example", "127.0.0.1.evil.example", "evillocalhost"),
        *("localhost@evil.example", "evil.example/.localhost", "0.0.0.0:8000", "192.0.2.1", "[::1", ""),
    ],
)
def test_a_foreign_host_is_refused(host):
    assert ask({"host": host})[0] == ask({"host": host}, "GET", origins=["*"])[0] == 403


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize(
    "origin", [EVIL, "null", "", "http://localhost:3000", "http://127.0.0.1:8000.evil.example", f"{APP}:444"]
)
def test_a_foreign_origin_is_refused(origin, address):
    for options in ({}, {"origins": [APP]}, {"hosts": ["*"]}):
        for method in ("POST", "OPTIONS"):
            status, headers = ask(
                {"origin": origin, "content-type": "text/plain"}, method, address, **options
            )
            assert (status, headers.get("access-control-allow-origin")) == (403, None)


def test_on_another_address_any_name_will_do_but_not_for_a_page():
    assert ask({"host": "llm:8000"}, address="0.0.0.0")[0] == 200
    assert ask({"host": "llm:8000", "origin": "http://llm:8000"}, address="0.0.0.0")[0] == 403


def test_with_a_key_a_proxy_needs_no_option():
    headers = {"host": "llm.example", "origin": APP}
    assert (ask(headers, key="k")[0], ask(headers | {"authorization": "Bearer k"}, key="k")[0]) == (401, 200)


def test_the_key_may_come_in_anthropics_header():
    statuses = [ask({"x-api-key": key}, key="k")[0] for key in ("k", "", "kk", "Bearer k")]
    assert statuses == [200, 401, 401, 401]


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_allowed_hosts(address):
    names = ["llm.example", "LLM.example:8443", "localhost", "sub.llm.example"]
    statuses = [ask({"host": name}, address=address, hosts=["LLM.example:443"])[0] for name in names]
    assert statuses == [200, 200, 200, 403]
    assert ask({"host": "any.example"}, address=address, hosts=["*"])[0] == 200


@pytest.mark.parametrize(("given", "answer"), [(APP, APP), ("HTTPS://App.example:443/", APP), ("*", "*")])
def test_an_allowed_origin_gets_cors_even_on_a_refusal(given, answer):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-any",
    }
    for method, more, expected in [
        ("OPTIONS", asking, 200),
        ("POST", {"authorization": "Bearer k"}, 200),
        ("POST", {}, 401),
    ]:
        status, headers = ask({"origin": APP, **more}, method, key="k", origins=[given])
        assert (status, headers["access-control-allow-origin"]) == (expected, answer)
        assert "access-control-allow-credentials" not in headers


@pytest.mark.parametrize("given", ["app.example", f"{APP}/page", "https://*.example", "http://[", ""])
def test_a_malformed_option_is_named(given):
    with pytest.raises(JaxirError, match="--allow-origin takes"):
        Access.parse("127.0.0.1", None, [given], [])
    with pytest.raises(JaxirError, match="--allow-host takes"):
        Access.parse("127.0.0.1", None, [], [f"http://{given}"])

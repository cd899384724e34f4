"""The life of a real server process: starting, under load, idle and stopping."""

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from tests.support.served_model import CITY, CTX, HELLO, OPTIONS, TOOLS, write_model
from tests.support.server import serving

ENDLESS = {"prompt": "a", "max_tokens": CTX - 1, "ignore_eos": True, "temperature": 0}
EARLY = {"prompt": "Once", "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def llm(model_file):
    return jaxir.load(model_file, ctx=CTX)


@pytest.fixture(scope="module")
def server(model_file):
    with serving(model_file, model_file.parent, *OPTIONS, compile_first=False) as running:
        running.early = running.call("/v1/completions", EARLY)[1], running.compiled
        running.wait(lambda: "compiled the other programs" in running.log.read_text())
        running.compiled = running.metric("jaxir_compilations_total")
        yield running


def test_it_answers_while_it_compiles_the_rarer_programs(server, llm):
    reply, compiled = server.early
    assert compiled < server.compiled
    assert reply["choices"][0]["text"] == llm.generate("Once", max_tokens=8, temperature=0).text


def test_health_the_key_and_the_model(server):
    assert (server.while_warming, server.call("/health", key=None)[0]) == (503, 200)
    routes = server.call("/openapi.json")[1]["paths"].keys() - {"/health"} | {"/openapi.json", "/absent"}
    for route in routes:
        for key in (None, "sesam", "é"):
            status, body, _ = server.call(route, key=key)
            assert (status, body["error"]["message"]) == (401, "the API key is missing or wrong")
    (model,) = server.client.models.list().data
    assert (model.id, model.max_model_len) == ("tiny.gguf", CTX)
    assert server.client.models.retrieve("tiny.gguf") == model


def test_a_full_queue_refuses_and_hanging_up_stops_work_at_any_stage(server):
    generated = server.metric("jaxir_tokens_total", kind="completion")
    prefilling = {"prompt": [[n] * (CTX - 1) for n in range(8)], "max_tokens": 1, "stream": True}
    connections = [server.send(ENDLESS | {"n": 24})]
    server.wait(lambda: server.metric("jaxir_pages_in_use"))
    connections += [server.send(ENDLESS | {"n": 32, "stream": True}), server.send(prefilling)]
    server.wait(lambda: server.metric("jaxir_sequences_open") == 64)
    status, body, headers = server.call("/v1/completions", {"prompt": "a"})
    assert (status, body["error"]["type"], headers["retry-after"]) == (429, "rate_limit_error", "1")
    for connection in connections[1::-1]:
        connection.close()
    server.wait(lambda: server.metric("jaxir_sequences_open") <= 8)
    connections[2].close()
    server.settle()
    assert server.metric("jaxir_pages_in_use") == 0
    assert server.metric("jaxir_tokens_total", kind="completion") - generated < 8


def test_a_reader_that_never_reads_and_a_costly_schema_hold_no_one_up(server):
    costly = {"type": "string", "pattern": "^(a|b)*a(a|b){19}$"}
    body = {
        "prompt": "a",
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"anyOf": [costly] * 40}}},
    }
    with server.send(ENDLESS | {"stream": True, "logprobs": 20, "n": 4}), server.send(body):
        server.wait(lambda: server.metric("jaxir_sequences_scheduled"))
        assert server.call("/v1/completions", {"prompt": "a", "max_tokens": 3})[0] == 200
        assert server.metric("jaxir_sequences_open") >= 4  # its replies are all made, and still unread
    server.settle()


def mixed_request(number):
    rng = random.Random(number)
    text = "shared opening " * rng.choice([0, 4, 20]) + str(number)
    body = {
        "seed": number,
        "temperature": rng.choice([0, 1]),
        "max_tokens": rng.choice([1, 9, 40]),
        "stream": rng.random() < 0.5,
    }
    if rng.random() < 0.4:
        return "/v1/completions", body | {
            "prompt": text,
            "n": rng.choice([1, 2]),
            "echo": rng.random() < 0.3,
            "logprobs": 1,
        }
    extra = rng.choice(
        [
            {},
            {"stop": "e"},
            {"tools": TOOLS},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ]
    )
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]} | extra


def choices_of(server, number):
    status, reply, _ = server.call(*mixed_request(number))
    assert status == 200
    events = (
        [reply] if isinstance(reply, dict) else [json.loads(line[6:]) for line in reply.split("\n\n")[:-2]]
    )
    return sorted((choice for event in events for choice in event["choices"]), key=lambda each: each["index"])


def under_load(server, numbers):
    def ask(number):
        if number % 5:
            return choices_of(server, number)
        route, body = mixed_request(number)
        with server.send(body | {"max_tokens": 500, "ignore_eos": True}, route):
            time.sleep(number % 7 / 200)
        return None

    with ThreadPoolExecutor(32) as clients:
        replies = dict(zip(numbers, clients.map(ask, numbers), strict=True))
    server.settle()
    return replies


def test_under_load_each_reply_is_its_solo_run_and_nothing_compiles_or_leaks(server):
    for number, reply in under_load(server, range(200)).items():
        assert reply is None or reply == choices_of(server, number)
    assert server.metric("jaxir_compilations_total") == server.compiled
    assert server.metric("jaxir_pages_in_use") == 0


@pytest.mark.slow
def test_memory_is_flat_over_ten_times_that_load(server):
    under_load(server, range(400))
    before = server.metric("process_resident_memory_bytes")
    under_load(server, range(400, 2400))
    grown = server.metric("process_resident_memory_bytes") - before
    print(f"from {before / 1e6:.0f} MB, it grew by {grown / 1e6:.1f}")
    assert grown < 0.05 * before


def test_an_idle_server_uses_no_processor(server):
    server.settle()
    before = server.metric("process_cpu_seconds_total")
    time.sleep(2)
    assert server.metric("process_cpu_seconds_total") - before < 0.06


@pytest.mark.slow
def test_a_draft_speeds_the_same_replies(model_file, llm, tmp_path):
    with serving(
        model_file,
        tmp_path,
        "--ctx",
        CTX,
        "--max-batch",
        1,
        "--draft",
        "ngram",
        "--draft-policy",
        "fixed:nodes=7",
    ) as own:
        reply = own.call("/v1/completions", ENDLESS | {"max_tokens": 300})[1]
        assert reply["choices"][0]["text"] == llm.generate("a", max_tokens=300, ignore_eos=True).text
        assert own.metric("jaxir_tokens_total", kind="accepted") > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--api-key", " "], "--api-key is empty"), (["--port"], "cannot listen on 127.0.0.1")],
)
def test_bad_options_are_named_before_the_model_loads(server, options, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        CliRunner().invoke(
            app,
            ["serve", "-m", "absent", *options, *[str(server.port)] * (len(options) % 2)],
            catch_exceptions=False,
        )


def test_last_of_all_sigterm_drains_and_the_log_has_no_prompt(server):
    server.client.chat.completions.create(model="any", messages=HELLO, max_tokens=1)
    stream = server.client.completions.create(
        model="any", prompt="a", max_tokens=3000, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    assert (len(list(stream)), server.process.wait(60)) == (2999, 0)
    assert "secret" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()

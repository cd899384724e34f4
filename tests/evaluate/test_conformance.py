import io
import json
import subprocess
import sys

import gguf
import numpy as np
import pytest

from jaxir.evaluate.conformance import serve
from jaxir.evaluate.conformance.adapter import Adapter
from jaxir.evaluate.conformance.protocol import answer
from jaxir.ops.formats import FORMATS
from tests.reference import documents, fixtures, interpreter, published
from tests.support import models
from tests.support.data import ROOT, shared


def ask(method, **params):
    """One request, through the protocol's text."""
    replies = io.StringIO()
    serve([json.dumps({"id": 7, "method": method, "params": params}).encode()], replies)
    reply = json.loads(replies.getvalue())
    assert reply.keys() == {"id", "result"}, reply
    return reply["result"]


def run_case(name):
    case = fixtures.case(name)
    result = ask("run_node", node=case["node"], inputs=case["inputs"], weights=case["weights"], state=None)
    fixtures.assert_matches(fixtures.decode(result["outputs"]), fixtures.decode(case["expect"]))
    if "expect_state" in case:
        fixtures.assert_matches(fixtures.decode(result["state"]), fixtures.decode(case["expect_state"]))


@pytest.mark.parametrize("name", fixtures.case_names())
def test_op_cases(name):
    run_case(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", fixtures.case_names())
def test_op_cases_on_plain_xla(name):
    with models.plain_xla():
        run_case(name)


def test_a_node_resumes_from_a_given_state():
    case = fixtures.case(next(name for name in fixtures.case_names() if name.startswith("ssm_scan/")))
    ((name, rows),) = fixtures.decode(case["inputs"]).items()
    state = None
    for part in (rows[:2], rows[2:]):
        inputs = fixtures.encode({name: part})
        result = ask("run_node", node=case["node"], inputs=inputs, weights=case["weights"], state=state)
        state = {slot: {"decl": {}, "tensors": tensors} for slot, tensors in result["state"].items()}
    fixtures.assert_matches(fixtures.decode(result["state"]), fixtures.decode(case["expect_state"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in fixtures.case_names() if n.startswith(("recurrence/", "attention/"))]
)
def test_gradients_match_central_differences(name):
    case, rng = fixtures.case(name), np.random.default_rng(0)
    node, inputs, weights = case["node"], fixtures.decode(case["inputs"]), fixtures.decode(case["weights"])
    out_grad = rng.normal(size=case["expect"][node["out"]]["shape"]).astype(np.float32)
    given = {"inputs": case["inputs"], "weights": case["weights"], "out_grad": fixtures.encode(out_grad)}
    grads = fixtures.decode(ask("run_node_grad", node=node, **given)["grads"])
    assert grads.keys() == (inputs | weights).keys()

    def objective(name, step):
        moved = [
            {k: np.float64(a) + step * (k == name) if k == name else a for k, a in d.items()}
            for d in (inputs, weights)
        ]
        return (interpreter.run_node(node, *moved, np.float64)[0][node["out"]] * out_grad).sum()

    for name, grad in grads.items():
        direction = rng.normal(size=grad.shape)
        slope = (objective(name, 1e-6 * direction) - objective(name, -1e-6 * direction)) / 2e-6
        assert (grad * direction).sum() == pytest.approx(slope, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantize(name):
    storage = gguf.GGMLQuantizationType[name]
    data = models.random_blocks(np.random.default_rng(0), storage, 1, 512)
    values = ask("dequantize", type=name, n=512, bytes=data.tobytes().hex())["values"]
    assert values == fixtures.encode(gguf.dequantize(data, storage).ravel())


def test_documents_are_accepted_and_their_digests_match():
    paths = {path.name: path for path in shared("ir/documents").iterdir()}
    assert [ask("check", gguf=None, ir=str(path)) for path in paths.values()] == [{"accepted": True}] * 18
    digests = {ask("digest", text=path.read_text(), prose=False)["sha256"] for path in paths.values()}
    assert len(digests & set(json.loads(shared("ir/digests.json").read_text()).values())) == 5
    assert "negative zero" in ask("digest", text='{"a": -0.0}', prose=False)["refused"]


def test_a_refusal_is_a_result_that_names_its_rule(tmp_path):
    document = published.published("pk_llama")
    models.write_document(tmp_path / "model.gguf", document)
    document["block"]["nodes"][1]["weight"] = "absent"
    (tmp_path / "other.json").write_text(json.dumps(document))
    assert ask("check", gguf=str(tmp_path / "model.gguf"), ir=None) == {"accepted": True}
    refusal = ask("check", gguf=str(tmp_path / "model.gguf"), ir=str(tmp_path / "other.json"))
    assert not refusal["accepted"]
    assert "rule 25" in refusal["message"]


class Trace:
    def __init__(self, tmp_path, name, evict=None):
        self.document, self.adapter = published.published(name), Adapter()
        self.weights = models.write_document(tmp_path / "model.gguf", self.document)
        self.opened = self.adapter.open(str(tmp_path / "model.gguf"), None, evict)

    def __call__(self, method, **params):
        request = {"id": 1, "method": method, "params": {"session": self.opened["session"], **params}}
        return answer(self.adapter, json.dumps(request).encode())


@pytest.mark.parametrize("evict", [None, False])
def test_reports_under_eviction(tmp_path, evict):
    call, block = Trace(tmp_path, "pk_state", evict), [400, 401, 402]
    assert call.opened | {"session": ""} == {"session": "", "vocab": 400, "applications": 2, "state_k": 3}
    result = call("forward", ids=[5, 6, *block, 7, 8, *block, 9], report=["kv_positions", "kv_rows"])[
        "result"
    ]
    held = [2, 3, 4, 7, 8, 9, 10] if evict is None else list(range(11))
    assert result == {"len": 11, "kv_positions": {"kv": [held] * 2}, "kv_rows": {"kv": [len(held)] * 2}}
    held = [2, 3, 4, 5] if evict is None else list(range(6))
    assert call("truncate", n=6, report=["kv_positions"])["result"]["kv_positions"] == {"kv": [held] * 2}


def test_reports_under_depth_routing(tmp_path):
    call = Trace(tmp_path, "pk_mor_window")
    ids = list(map(int, documents.random_ids(call.document, np.random.default_rng(0), 12)))
    depths = list(interpreter.run(call.document, call.weights, ids).depths)
    call("forward", ids=ids[:7])
    result = call("forward", ids=ids[7:], report=["depth", "kv_rows", "recurrent"])["result"]
    steps = call.document["block"]["nodes"][0]["step"]["per_layer"]
    rows = [sum(depth > step for depth in depths) for step in steps]
    assert result == {"len": 12, "depth": depths[7:], "kv_rows": {"kv": rows}, "recurrent": {}}
    assert len(set(rows)) > 1


def test_errors_leave_the_session_as_it_was(tmp_path):
    call = Trace(tmp_path, "pk_mamba_ssm_scan")
    call("forward", ids=[1, 2, 3])
    assert call("snapshot", tag="a")["result"] == {"len": 3}
    for method, params in [
        ("forward", {"ids": []}),
        ("forward", {"ids": [1, 99]}),
        ("forward", {"ids": [1] * 99}),
        ("truncate", {"n": 4}),
        ("truncate", {"n": 1, "report": ["logits"]}),
        ("restore", {"tag": "b"}),
    ]:
        assert "error" in call(method, **params)
    assert call("forward", ids=[4])["result"] == {"len": 4}
    restored = call("restore", tag="a", report=["recurrent"])["result"]
    fixtures.assert_matches(
        restored["recurrent"], interpreter.run(call.document, call.weights, [1, 2, 3]).recurrent
    )
    assert call("close")["result"] == {}
    assert "no open session" in call("forward", ids=[1])["error"]


def test_chat_methods():
    turns = {role: {"open": f"<{role}>", "close": "."} for role in ("user", "assistant")}
    record = {
        "name": "t",
        "version": 1,
        **turns,
        "generation_prompt": "<go>",
        "stop": {"eos": ["."], "turn": []},
    }
    given = {"record": record, "generation_prompt": True, "thinking": None}
    assert ask("render_chat", messages=[{"role": "user", "content": "a"}], **given) == {
        "text": "<user>a.<go>"
    }
    assert "refused" in ask("render_chat", messages=[{"role": "tool", "content": "a"}], **given)
    tokens = {"0": "<call>", "1": "hi", "2": '{"name": "f", "arguments": {}}'}
    assert ask("parse_reply", tokens=tokens, ids=[1], call_id=0) == {
        "parsed": True,
        "content": "hi",
        "tool_calls": [],
    }
    assert ask("parse_reply", tokens=tokens, ids=[0], call_id=0) == {"parsed": False}


def test_the_command_outlives_bad_requests():
    lines = 'nonsense\n\n{"id": 1, "method": "fly"}\n{"id": 2, "method": "hello", "params": {}}\n'
    done = subprocess.run(
        [sys.executable, "-m", "jaxir", "conformance"], input=lines, capture_output=True, text=True, cwd=ROOT
    )
    broken, unknown, hello = map(json.loads, done.stdout.splitlines())
    assert ("error" in broken, "skip" in unknown, hello["id"]) == (True, True, 2)
    assert len(hello["result"]["methods"]) == 14

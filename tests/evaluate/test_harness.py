import json
import os
import string
from unittest.mock import create_autospec

import numpy as np
import pytest
from jax.tree import leaves
from typer.testing import CliRunner

import jaxir
from jaxir import JaxirError
from jaxir.cli import app
from jaxir.files import Journal
from tests.support import models, tasks
from tests.support.data import hub_folder, reference
from tests.support.embedders import save_byte_tokenizer
from tests.support.transformers_models import tiny_model

os.environ.update(tasks.OFFLINE)  # which `datasets` reads as it is imported

from lm_eval.api.instance import Instance

from jaxir.evaluate.harness import JaxirLM, loading, requests


def asked(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def logprobs(llm, ids):
    """Of each id but the first."""
    logits = np.float64(llm.logits(ids[:-1]))
    return logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1))


def test_loglikelihood_moves_spaces_and_cuts_from_the_left(tiny):
    with pytest.warns(jaxir.JaxirWarning, match="cut from the left"):
        found = JaxirLM(tiny).loglikelihood(asked(("a ", "bc"), ("a ", "d"), ("", "e"), ("xy" * 200, "z")))
    expected = [(b"a bc", 3), (b"a d", 2), ([models.END, *b"e"], 1), (b"xy" * 160 + b"z", 1)]
    assert [logprob for logprob, _ in found] == pytest.approx(
        [logprobs(tiny, list(ids))[-count:].sum() for ids, count in expected], abs=1e-4
    )


def test_a_continuation_that_merges_into_its_context_is_still_scored(tmp_path):
    tokens = models.byte_vocabulary()["tokenizer.ggml.tokens"]
    llm = jaxir.load(
        models.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.tokens": ["ab", *tokens[1:]]})
    )
    ((logprob, _),) = JaxirLM(llm).loglikelihood(asked(("ta", "b")))
    assert logprob == pytest.approx(logprobs(llm, [ord("t"), 0])[0], abs=1e-4)


def test_a_document_of_three_windows_has_each_token_scored_once(tiny):
    ids = np.random.default_rng(0).integers(97, 123, 700).tolist()
    windows = [([models.END, *ids[:320]], 320), (ids[319:640], 320), (ids[-321:], 60)]
    expected = sum(logprobs(tiny, window)[-count:].sum() for window, count in windows)
    assert JaxirLM(tiny).loglikelihood_rolling(asked((bytes(ids).decode(),), ("",))) == pytest.approx(
        [expected, 0]
    )


def test_generate_until(tiny):
    text, model = tiny.generate("hello", max_tokens=12).text, JaxirLM(tiny)
    stop = next(each for each in text[2:] if each.isascii())
    sampled = {"do_sample": True, "max_gen_toks": 8}
    stopped, *draws = model.generate_until(
        asked(("hello", {"until": [stop], "max_gen_toks": 12}), ("hello", sampled), ("hello", sampled))
    )
    assert stopped == text.partition(stop)[0]
    assert draws[0] != draws[1]
    for settings, cause in (({"num_beams": 4}, "num_beams"), ({"max_gen_toks": 320}, "larger --ctx")):
        with pytest.raises(JaxirError, match=cause):
            model.generate_until(asked(("hello", settings)))


def test_the_chat_template_can_leave_a_reply_open(tiny):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is"}]
    opening = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert JaxirLM(tiny).apply_chat_template(messages[:1]) == opening
    assert JaxirLM(tiny).apply_chat_template(messages, add_generation_prompt=False) == opening + "It is"


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"delta": "weights"}, "does not support delta='weights'"),
        ({"ctx": 64}, "loaded already; give ctx"),
        ({"max_length": 321}, "the context holds 320"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"add_bos_token": "no"}, "true or false"),
        ({"think_end_token": 999}, "from 0 to 261"),
        ({"enable_thinking": True}, "needs think_end_token"),
        ({"enable_thinking": True, "think_end_token": "</think>"}, "only for tasks that generate"),
    ],
)
def test_a_keyword_that_cannot_be_honoured_is_refused(tiny, keywords, cause):
    harmless = {"batch_size": "auto", "revision": "main", "trust_remote_code": True}
    with pytest.raises(JaxirError, match=cause):
        JaxirLM(tiny, **harmless, **keywords).loglikelihood(asked(("a", "b")))


def test_the_hf_back_ends_keywords_choose_what_is_loaded(tiny, monkeypatch):
    load = create_autospec(jaxir.load, return_value=tiny)
    monkeypatch.setattr(loading, "load", load)
    JaxirLM.create_from_arg_string("pretrained=org/name,revision=step1000,dtype=float32,max_length=64")
    load.assert_called_once_with("org/name@step1000", ctx=64, precision="exact")


@pytest.mark.parametrize("end", ["<|im_start|>", models.START])
def test_a_stop_ends_the_answer_and_not_the_thinking(tmp_path, end):
    template = {"tokenizer.chat_template": "{# </think> #}"}
    llm = jaxir.load(models.write_llama(tmp_path / "m.gguf", metadata=template))
    script = dict(zip([*b"h.", models.START, *b"\nyes!n"], range(900, 0, -100), strict=True))
    settings = {"until": [".", "!"], "max_gen_toks": 9, "logit_bias": script, "presence_penalty": 1e4}
    assert JaxirLM(llm).generate_until(asked(("Q", settings))) == ["h"]
    assert JaxirLM(llm, think_end_token=end).generate_until(asked(("Q", settings))) == ["yes"]


@pytest.mark.filterwarnings("ignore:some requests are cut")
@pytest.mark.parametrize("template", models.quick_and_slow([None, "<s> $A"], 1))
def test_keywords_mean_what_they_do_to_the_hf_back_end(tmp_path, template):
    reference("accelerate")
    from lm_eval.models.huggingface import HFLM

    tiny_model("llama", vocab_size=261).save_pretrained(tmp_path)
    save_byte_tokenizer(
        tmp_path, template, chat_template="{{ enable_thinking }} {{ mood }} {{ messages[0].content }}"
    )
    story = "The cat sat on a mat. " * 2
    writing = asked(*((each, {"until": ["e"], "max_gen_toks": 12}) for each in (story, "Hi", "<s>Go")))
    loaded = JaxirLM(tmp_path, dtype="float32")
    thought = max(loaded.generate_until(writing), key=lambda text: sum(map(str.isalpha, text)))
    marker = next(each for each in thought[:-1] if each in string.ascii_letters)
    for keywords in (
        {"max_length": 16, "add_bos_token": not template},
        {"prefix_token_id": 40, "think_end_token": marker},
        {"think_end_token": str(loaded.tok_encode(marker)[-1]), "enable_thinking": False},
    ):
        keywords |= {"dtype": "float32", "device": "cpu", "chat_template_args": {"mood": "calm"}}
        ours, theirs = (
            leaves(
                [
                    model.loglikelihood(asked((story, "Then"), ("", "It"))),
                    model.loglikelihood_rolling(asked((story,))),
                    model.generate_until(writing),
                    model.apply_chat_template([{"role": "user", "content": "Q"}]),
                ]
            )
            for model in (JaxirLM(loaded.llm, **keywords), HFLM(str(tmp_path), **keywords))
        )
        assert ours == [pytest.approx(each, rel=1e-4) if isinstance(each, float) else each for each in theirs]
        assert thought not in ours or "max_length" in keywords


@pytest.mark.slow
def test_the_command_resumes(tiny_file, tmp_path, monkeypatch):
    def invoke(*more):
        arguments = ["eval", "--tasks", tmp_path / "tasks", "-m", tiny_file, "--log-samples", *more]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def interrupted(journal, line, append=Journal.append):
        append(journal, line[:9] if (last := journal.path.read_bytes().count(b"\n") == 4) else line)
        if last:
            raise KeyboardInterrupt

    (tmp_path / "tasks").mkdir()
    tasks.write_task(tmp_path / "tasks", "choice", 5)
    whole = json.loads(invoke("--json").stdout)
    with pytest.warns(jaxir.JaxirWarning, match="context of 20 tokens"):
        invoke("--model-args", "max_length=20,add_bos_token=True")
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", interrupted)
        assert invoke("-o", tmp_path / "results.json").exit_code

    ran, admit = [], requests._admit
    monkeypatch.setattr(requests, "_admit", lambda *args: ran.append(1) or admit(*args))
    assert "acc_norm" in invoke("-o", tmp_path / "results.json").stdout
    assert json.loads((tmp_path / "results.json").read_text())["samples"] == whole["samples"]
    assert (len(ran), (tmp_path / "results.json.answers").exists()) == (2, False)


@pytest.mark.slow
def test_a_broken_task_is_one_message(tiny, tmp_path):
    from jaxir.evaluate.harness.tasks import find_tasks, run_tasks

    with pytest.raises(JaxirError, match=r"cannot read absent\.yaml"):
        find_tasks(["absent.yaml"])
    path = tasks.write_task(tmp_path, "choice", 1, doc_to_text="{{absent}}")
    with pytest.raises(JaxirError, match="'absent' is undefined"):
        run_tasks(JaxirLM(tiny), find_tasks([str(path)]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:some requests are cut")
@pytest.mark.parametrize("chat", [False, True])
def test_results_equal_those_of_the_hf_back_end(tmp_path, chat):
    folder = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    reference("accelerate")
    reference("torch").set_num_threads(1)  # its threads spin while other tests have the cores
    from lm_eval.models.huggingface import HFLM

    from jaxir.evaluate.harness.tasks import find_tasks, run_tasks

    kinds = ["choice", "generation"] if chat else list(tasks.KINDS)
    found = find_tasks([str(tasks.write_task(tmp_path, kind, 1 if chat else 2)) for kind in kinds])
    ctx = 96 if chat else 64  # so that a story takes three windows, and two examples do not fit
    ours, theirs = (
        run_tasks(model, found, num_fewshot=1 if chat else 2, apply_chat_template=chat, bootstrap_iters=0)
        for model in (
            JaxirLM(folder, precision="exact", ctx=ctx),
            HFLM(str(folder), dtype="float32", device="cpu", max_length=ctx),
        )
    )
    for kind in kinds:
        got, expected = (leaves([each["results"][kind], each["samples"][kind]]) for each in (ours, theirs))
        assert got == [
            pytest.approx(each, rel=1e-4) if isinstance(each, float) else each for each in expected
        ]

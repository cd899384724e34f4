"""A request's `model` chooses its adapter."""

import openai
import pytest

import jaxir
from tests.support.adapters import random_adapter
from tests.support.server import serving

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.slow
def test_each_name_is_listed_and_answers_as_the_api_does(tiny, tiny_file, tmp_path):
    jaxir.save_adapter(random_adapter(tiny.model), tiny.model, file := tmp_path / "sql.gguf")
    llm = jaxir.load(tiny_file, ctx=64, adapters={"sql": file})
    options = "--name", "base", "--adapter", f"sql={file}", "--ctx", 64, "--max-batch", 1
    with serving(tiny_file, tmp_path, *options) as server:
        assert [each.id for each in server.client.models.list()] == ["base", "sql"]
        assert server.client.models.retrieve("sql").parent == "base"
        for model, adapter in [("base", None), ("sql", "sql")]:
            settings = {"model": model, "temperature": 0}
            reply = server.client.chat.completions.create(
                messages=HELLO, max_tokens=4, logprobs=True, **settings
            )
            expected = llm.chat(HELLO, max_tokens=4, logprobs=0, adapter=adapter)
            assert reply.model == model
            assert [each.logprob for each in reply.choices[0].logprobs.content] == [
                each.logprob for each in expected.logprobs
            ]

            (score,) = llm.score([("a", "bc")], adapter=adapter)
            echo = server.client.completions.create(
                prompt="abc", echo=True, logprobs=0, max_tokens=0, **settings
            )
            assert sum(echo.choices[0].logprobs.token_logprobs[1:]) == pytest.approx(score.logprob)
            scored = server.call("/score", {"context": "a", "continuations": ["bc"], "model": model})[1]
            assert scored["scores"][0]["logprob"] == score.logprob
        with pytest.raises(openai.NotFoundError, match="'base', 'sql'"):
            server.client.responses.create(model="sq", input="Hello")
        assert server.metric("jaxir_compilations_total") == server.compiled

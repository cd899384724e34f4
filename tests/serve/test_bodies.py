import asyncio
import json

import pytest
from fastapi import Request

from jaxir.api.bodies.completions import ChatBody, CompletionBody
from jaxir.serve import bodies
from jaxir.serve.dialects.messages_body import MessagesBody
from jaxir.serve.dialects.responses_body import ResponsesBody
from jaxir.serve.places import Places
from jaxir.serve.settings import HttpError

MOST = 2**20


def read(data, model=ChatBody):
    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    messages = [{"type": "http.request", "body": data}]
    request = Request({"type": "http", "headers": []}, receive)
    return asyncio.run(bodies.read_json(request, model, Places(1), MOST, with_images=4 * MOST))


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    "body",
    [
        saying({"type": "image_url", "image_url": {"url": "a" * 3 * MOST}}, {"type": "text", "text": "Hi"}),
        {"prompt": '\\"[{,\\' * (MOST // 9)},
        {"prompt": [1] * (MOST // 2 - 20)},
    ],
    ids=["image", "punctuation", "ids"],
)
def test_a_large_body_is_read(body):
    model = ChatBody if "messages" in body else CompletionBody
    assert read(json.dumps(body, separators=(",", ":")).encode(), model).prompts == [*body.values()]


def anthropic_saying(text, data):
    source = {"type": "base64", "media_type": "image/png", "data": data}
    return saying({"type": "text", "text": text}, {"type": "image", "source": source})


def responses_saying(text, data):
    parts = {"type": "input_text", "text": text}, {"type": "input_image", "image_url": data}
    return {"input": saying(*parts)["messages"]}


def chat_saying(text, data):
    return saying({"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": data}})


@pytest.mark.parametrize(
    ("model", "asking"),
    [(ChatBody, chat_saying), (ResponsesBody, responses_saying), (MessagesBody, anthropic_saying)],
)
def test_only_images_may_pass_the_limit(model, asking):
    ((message,),) = read(json.dumps(asking("Hi", "a" * 2 * MOST)).encode(), model).prompts
    assert message["content"][1]["image_url"]["url"].endswith("a" * 2 * MOST)
    with pytest.raises(HttpError, match="1,048,576 bytes besides its images"):
        read(json.dumps(asking("a" * MOST, "a")).encode(), model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("value", "count"),
    [("[]", MOST // 8), ("1", MOST * 3 // 4), ('""', MOST // 2), ("7" * 999, 1500)],
    ids=range(4),
)
def test_too_many_values_are_refused_unparsed(value, count, encoding):
    with pytest.raises(HttpError, match="too many JSON values"):
        read(('{"a":"\\"\\\\","b":[' + f"{value}," * count + "not JSON").encode(encoding))

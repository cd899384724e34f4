"""Requests to OpenAI's Responses API. Nothing is stored, so each has its whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from jaxir.api.bodies.base import Body, CallBody, Many, Part, Switch, Tagged, UnsupportedError, default_type
from jaxir.api.bodies.formats import Format
from jaxir.api.bodies.sampling import Limit, Sampling
from jaxir.api.openai_format import Call, Json
from jaxir.pacing import pace
from jaxir.text.tools import MAX_TOOLS

_OF_STORED_STATE = ("previous_response_id", "conversation", "prompt")


class InputText(Part):
    type: Literal["input_text", "output_text", "text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class Refusal(Part):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return {"type": "text", "text": self.refusal}


class InputImage(Part):
    type: Literal["input_image"]
    image_url: str = Field(description="A data URL. No other is fetched.")

    def part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Content = str | Many[Tagged[InputText | InputImage | Refusal]]


class MessageItem(Part):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Thought(Part):
    text: str


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Many[Thought] | None = None
    summary: Many[Thought] | None = None


class CallItem(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


Item = Annotated[Tagged[MessageItem | ReasoningItem | CallItem | ResultItem], default_type("message")]


class FunctionTool(Body):
    ignored: ClassVar = ("output_schema",)
    only: ClassVar = {"defer_loading": [False], "allowed_callers": [["direct"]]}
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ToolName(Part):
    type: Literal["function"]
    name: str


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many[ToolName], Field(max_length=MAX_TOOLS)]


class TextSettings(Body):
    only: ClassVar = {"verbosity": ["medium"]}
    format: Format | None = None


class ReasoningSettings(Body):
    ignored: ClassVar = ("summary", "generate_summary")
    only: ClassVar = {"context": ["auto"], "mode": ["standard"]}
    effort: str | None = Field(None, examples=["none", "low", "medium", "high"])


class ResponsesBody(Sampling, CallBody):
    ignored: ClassVar = (
        *(name for name in Sampling.ignored if name != "metadata"),
        *("stream_options", "client_metadata"),
        "max_tool_calls",  # which counts only built-in tools
        "truncation",  # a prompt that does not fit is refused either way
    )
    only: ClassVar = Sampling.only | {
        "background": [False],
        "top_logprobs": [0],
        "include": [["reasoning.encrypted_content"], []],
    }
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: Many[Tagged[FunctionTool]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Tagged[ToolName | AllowedTools] | Literal["auto", "required", "none"] = "auto"
    parallel_tool_calls: Switch = True
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: Json | None = None
    metadata: Annotated[dict[str, Any], Field(max_length=256)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_stateless(cls, given: Any) -> Any:
        for name in _OF_STORED_STATE if isinstance(given, dict) else ():
            if given.get(name) is not None:
                raise UnsupportedError(name, "nothing is stored, so send the whole conversation as input")
        return given

    def call(self) -> Call:
        tools = [tool.given("name", "description", "parameters") for tool in self.tools]
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.model_dump()
        calling = {"tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
        keywords = self.sampling_keywords(self.max_output_tokens)
        keywords |= self.given(template="chat_template_kwargs")
        keywords |= {"tools": [{"type": "function", "function": tool} for tool in tools], **calling}
        if self.text and self.text.format:
            keywords["schema"] = self.text.format.wanted()
        if self.reasoning:
            keywords |= self.reasoning.given(reasoning_effort="effort")
        repeated = self.given("instructions", "max_output_tokens", "temperature", "top_p") | calling
        repeated["tools"] = [dict(tool) for tool in self.tools]
        repeated["metadata"] = {k: v for k, v in (self.metadata or {}).items() if isinstance(v, str)}
        messages = self._messages()
        return Call(True, [messages], keywords, model=self.model, streams=self.stream, repeated=repeated)

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            pace(4)
            if isinstance(item, ResultItem):
                result = {"tool_call_id": item.call_id, "content": _parts(item.output)}
                messages.append({"role": "tool", **result})
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": _parts(item.content)})
            else:
                _add_to_reply(messages, item)
        return messages


def _add_to_reply(messages: list[Json], item: MessageItem | ReasoningItem | CallItem) -> None:
    """The items of one reply are one message of a chat."""
    if isinstance(item, ReasoningItem) and not (item.content or item.summary):  # another server's, encrypted
        return
    if not messages or messages[-1]["role"] != "assistant" or _begins_another(messages[-1], item):
        messages.append({"role": "assistant", "content": ""})
    reply = messages[-1]
    if isinstance(item, CallItem):
        call = {"id": item.call_id, "type": "function", "function": item.given("name", "arguments")}
        reply.setdefault("tool_calls", []).append(call)
    elif isinstance(item, ReasoningItem):
        reply["reasoning_content"] = "\n\n".join(each.text for each in item.content or item.summary or ())
    else:
        reply["content"] = _parts(item.content)


def _begins_another(reply: Json, item: Part) -> bool:
    taken = "reasoning_content" if isinstance(item, ReasoningItem) else "content"
    return not isinstance(item, CallItem) and bool(reply.get(taken))


def _parts(content: Content) -> str | list[Json]:
    return content if isinstance(content, str) else [each.part() for each in content]

"""Requests to OpenAI's two completion routes."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxir.api.bodies.base import AsGiven, CallBody, Many, Part, Prompt, Switch
from jaxir.api.bodies.formats import Formats
from jaxir.api.bodies.sampling import Limit, Sampling
from jaxir.api.openai_format import CHAT_URL, COMPLETIONS_URL, MAX_CHOICES, Call, Json
from jaxir.checks import check_integer, shown
from jaxir.errors import JaxirError
from jaxir.ops.sampling import MAX_ALTERNATIVES

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class ImageUrl(Part):
    url: str = Field(description="A data URL. No other is fetched.")


class ContentPart(Part):
    type: str = Field(examples=["text", "image_url"])
    text: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Part):
    name: str
    arguments: str | Json | None = None


class ToolCall(Part):
    id: str | None = None
    function: CalledFunction


class Message(Part):
    role: str = Field(examples=["system", "developer", "user", "assistant", "tool"])
    content: str | Many[ContentPart] | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None


Messages = Annotated[Many[AsGiven[Message]], Field(min_length=1)]


class Function(Part):
    name: str
    description: str | None = None
    parameters: Json | None = None


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function | None = None


class StreamOptions(Part):
    include_usage: bool = False


class _Completing(Sampling, Formats, CallBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None
    stream_options: StreamOptions | None = None

    def _call(self, chat: bool, prompts: list[Any], keywords: Json, echo: bool = False) -> Call:
        check_integer("n", self.n, 1, MAX_CHOICES // len(prompts))
        keywords |= self.sampling_keywords(self.max_completion_tokens, self.max_tokens, self.n_predict)
        keywords |= self.format_keywords()
        with_usage = bool(self.stream_options and self.stream_options.include_usage)
        return Call(chat, prompts, keywords, self.n, self.model, self.stream, with_usage, echo)


class CompletionBody(_Completing):
    only: ClassVar = Sampling.only | {"add_special_tokens": [True]}
    prompt: Prompt | Annotated[Many[Prompt], Field(max_length=MAX_CHOICES)]
    logprobs: Alternatives | bool = False
    echo: bool = False

    def call(self) -> Call:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        keywords = {} if self.logprobs is False else self.given("logprobs")
        return self._call(False, list(self.prompt) if many else [self.prompt], keywords, self.echo)


class ChatBody(_Completing):
    only: ClassVar = Sampling.only | {"echo": [False], "add_special_tokens": [False]}
    messages: Messages
    logprobs: bool | Alternatives = False
    top_logprobs: Alternatives = 0
    tools: Many[AsGiven[Tool]] | None = None
    tool_choice: str | Json | None = Field(None, examples=["auto", "required", "none"])
    parallel_tool_calls: Switch | None = None
    reasoning_effort: str | None = Field(None, examples=["none", "low", "medium", "high"])
    reasoning_budget: Limit | None = None
    reasoning_budget_tokens: Limit | None = None
    thinking_budget_tokens: Limit | None = None
    thinking_token_budget: Limit | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def call(self) -> Call:
        keywords = self.given("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")
        keywords |= self.given(template="chat_template_kwargs")
        budgets = "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
        if (budget := next(iter(self.given(*budgets, "thinking_token_budget").values()), -1)) != -1:
            keywords["reasoning_budget"] = budget
        if self.continue_final_message:
            if self.add_generation_prompt:
                raise JaxirError("continue_final_message and add_generation_prompt cannot both be true")
            keywords["continue_final_message"] = True
        elif self.add_generation_prompt is False:
            keywords["template"] = {"add_generation_prompt": False} | keywords.get("template", {})
        if self.logprobs is not False:
            keywords["logprobs"] = self.top_logprobs if self.logprobs is True else self.logprobs
        if self.top_logprobs and not self.logprobs:
            raise JaxirError("top_logprobs needs logprobs to be true")
        return self._call(True, [self.messages], keywords)


def read_request(url: Any, body: Any) -> Call:
    """A row of an OpenAI batch file, which is read as the server would read it."""
    if url not in (CHAT_URL, COMPLETIONS_URL):
        raise JaxirError(f"the url must be {CHAT_URL} or {COMPLETIONS_URL}, not {shown(url)}")
    if (call := (ChatBody if url == CHAT_URL else CompletionBody).read(body).call()).echo:
        raise JaxirError("the field 'echo' is not supported in a job")
    return call

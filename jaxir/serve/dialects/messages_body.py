"""Requests to Anthropic's Messages API."""

import json
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from jaxir.api.bodies.base import Body, CallBody, Many, Part, Tagged, default_type
from jaxir.api.bodies.formats import SchemaFormat
from jaxir.api.bodies.sampling import Limit, Sampling
from jaxir.api.openai_format import Call, Json
from jaxir.engine.options import MAX_STOPS
from jaxir.pacing import pace

B = TypeVar("B")


class TextBlock(Part):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class ImageSource(Part):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^image/[a-z0-9.+-]{1,40}$")]
    data: str


class ImageBlock(Part):
    type: Literal["image"]
    source: Tagged[ImageSource]

    def part(self) -> Json:
        url = f"data:{self.source.media_type};base64,{self.source.data}"
        return {"type": "image_url", "image_url": {"url": url}}


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def tool_call(self) -> Json:
        function = {"name": self.name, "arguments": json.dumps(self.input, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Tagged[TextBlock | ImageBlock]] = ""
    is_error: bool = False

    def message(self) -> Json:
        """Chat templates have no flag for a failure, so the text says it."""
        blocks = _blocks(self.content)
        parts = [each.part() for each in [*_blocks("Error: ") * self.is_error, *blocks]]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Tagged[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]]

    def messages(self) -> list[Json]:
        """In a chat, each tool's result is a message, and what the user adds comes after them."""
        blocks = _blocks(self.content)
        pace(4 + 4 * len(blocks))
        results = [each.message() for each in blocks if isinstance(each, ToolResultBlock)]
        own: Json = {"content": [each.part() for each in blocks if isinstance(each, TextBlock | ImageBlock)]}
        if thoughts := [each.thinking for each in blocks if isinstance(each, ThinkingBlock)]:
            own["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        if calls := [each.tool_call() for each in blocks if isinstance(each, ToolUseBlock)]:
            own["tool_calls"] = calls
        return results if results and not any(own.values()) else [*results, {"role": self.role, **own}]


class CustomTool(Body):
    ignored: ClassVar = ("cache_control", "strict", "eager_input_streaming")
    only: ClassVar = {"defer_loading": [False], "allowed_callers": [["direct"]], "input_examples": [[]]}
    name: str
    description: str | None = None
    input_schema: Json
    type: Literal["custom"] = "custom"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def keywords(self) -> Json:
        others = {"any": "required", "tool": {"type": "function", "function": {"name": self.name}}}
        choice = others.get(self.type, self.type)
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class Thinking(Body):
    ignored: ClassVar = ("display",)
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None

    def keywords(self) -> Json:
        if self.type == "disabled":
            return {"reasoning_effort": "none"}
        switches = {"enable_thinking": True, "thinking": True}
        return {"template": switches} | self.given(reasoning_budget="budget_tokens")


class OutputConfig(Body):
    effort: str | None = Field(default=None, examples=["low", "medium", "high"])
    format: SchemaFormat | None = None


class KeptThinking(Body):
    """The one edit that asks for nothing."""

    type: Annotated[str, Field(pattern="^clear_thinking_")]
    keep: Literal["all"]


class ContextManagement(Body):
    edits: Many[KeptThinking] | None = None


class MessagesBody(Sampling, CallBody):
    ignored: ClassVar = (*Sampling.ignored, "cache_control", "inference_geo", "speed", "diagnostics")
    only: ClassVar = Sampling.only | {"mcp_servers": [[]]}
    messages: Annotated[Many[Turn], Field(min_length=1)]
    system: str | Many[TextBlock] = ""
    max_tokens: Limit | None = None
    stop_sequences: Annotated[Many[str], Field(max_length=MAX_STOPS)] | None = None
    tools: Many[Annotated[Tagged[CustomTool], default_type("custom")]] = Field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None

    def call(self) -> Call:
        keywords = self.sampling_keywords(self.max_tokens)
        if self.stop_sequences:
            keywords["stop"] = [*self.stop_sequences, *keywords.get("stop", ())]
        functions = (tool.given("name", "description", parameters="input_schema") for tool in self.tools)
        keywords["tools"] = [{"type": "function", "function": function} for function in functions]
        config = self.output_config or OutputConfig()
        if format := config.format or self.output_format:
            keywords["schema"] = format.wanted()
        keywords |= config.given(reasoning_effort="effort")
        keywords |= self.tool_choice.keywords() if self.tool_choice else {}
        keywords |= self.thinking.keywords() if self.thinking else {}
        if self.chat_template_kwargs:
            keywords["template"] = keywords.get("template", {}) | self.chat_template_kwargs

        system = "\n\n".join(block.text for block in _blocks(self.system))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (message for turn in self.messages for message in turn.messages())
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            keywords["continue_final_message"] = True
        return Call(True, [messages], keywords, model=self.model, streams=self.stream)


def _blocks(content: str | list[B]) -> list[B] | list[TextBlock]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content

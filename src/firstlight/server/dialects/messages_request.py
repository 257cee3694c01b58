"""A request of Anthropic's Messages protocol, and its translation."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from firstlight.exceptions import ValidationError
from firstlight.log import quote
from firstlight.server import tools
from firstlight.server.dialects.conversation import Conversation, Piece, function, medium
from firstlight.server.dialects.request import Dialect, new_conversation
from firstlight.server.requests import NamedSchema, ResponseFormat
from firstlight.server.service import Service
from firstlight.server.turn import ChatRequest, Effort
from firstlight.server.wire import Json

# Claude Code opens its system prompt with such a block. It differs in each request, so no prefix would be reused.
_BILLING = "x-anthropic-billing-header"
_CARRIER = "thinking:"  # starts a signature that holds the thinking itself

Block = TypeVar("Block")
Filled = Annotated[str, Meta(min_length=1)]


class TextBlock(Struct, tag="text"):
    text: str


class Base64Source(Struct, tag="base64"):
    data: Filled
    media_type: str = ""


class UrlSource(Struct, tag="url"):
    url: Filled


class ImageBlock(Struct, tag="image"):
    source: Base64Source | UrlSource


class TextSource(Struct, tag="text"):
    data: str


class ContentSource(Struct, tag="content"):
    content: str | list[TextBlock | ImageBlock]


class DocumentBlock(Struct, tag="document"):
    source: TextSource | ContentSource | Base64Source | UrlSource
    title: str | None = None
    context: str | None = None


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]


class ToolReferenceBlock(Struct, tag="tool_reference"):
    tool_name: str


ContentBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    pass


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[ContentBlock] | None = None
    is_error: bool | None = None


class UserMessage(Struct, tag_field="role", tag="user"):
    content: str | list[ContentBlock | ToolResultBlock]


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    content: str | list[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock]


class SystemMessage(Struct, tag_field="role", tag="system"):
    content: str | list[TextBlock]


class MessagesTool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    type: str | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_chat(self, *, has_tools: bool) -> tools.ToolChoice | None:
        if self.type == "tool":
            return tools.Tool(tools.Function(self.name))
        if self.type == "any":
            return "required"
        return self.type if has_tools else None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesChat(ChatRequest, kw_only=True):
    omits_thinking: bool


class CountRequest(Dialect, kw_only=True):
    messages: list[UserMessage | AssistantMessage | SystemMessage]
    system: str | list[TextBlock] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the spelling of the beta

    # Known only so that they can be refused: ignoring one would give a wrong answer.
    container: Any = None
    mcp_servers: Any = None

    def translate(self, service: Service) -> MessagesChat:
        self.refuse("container", "mcp_servers")
        if not self.messages:
            raise ValidationError("`messages` is empty", param="messages")
        conversation = new_conversation(service, "messages")
        for index, message in enumerate([SystemMessage(self.system or []), *self.messages], -1):
            _add(conversation, message, f"messages[{index}].content")
        choice, config = self.tool_choice or MessagesToolChoice(), self.output_config or OutputConfig()
        form = config.format or self.output_format
        chat = MessagesChat(
            **self.chat_fields(conversation.finish(), continues=True),
            tools=[_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())] or None,
            tool_choice=choice.as_chat(has_tools=bool(self.tools)),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=ResponseFormat("json_schema", NamedSchema(form.schema)) if form else None,
            reasoning_effort=config.effort,
            omits_thinking=self.thinking is not None and self.thinking.display == "omitted",
        )
        if self.thinking is not None:
            is_on = self.thinking.type != "disabled"
            chat.chat_template_kwargs = {"enable_thinking": is_on} | (self.chat_template_kwargs or {})
            if service.frontend.info.reasoning is not None:  # a model that never thinks keeps to any budget
                chat.thinking_token_budget = self.thinking.budget_tokens if is_on else 0
        return chat


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None
    metadata: Any = None

    def translate(self, service: Service) -> MessagesChat:
        chat = super().translate(service)
        # The protocol demands the field, so clients send a large number whatever the model.
        chat.max_tokens = min(self.max_tokens, service.frontend.config.memory.max_model_len)
        chat.stop = self.stop_sequences
        return chat


def carry(thinking: str) -> str:
    """A signature by which thinking that is not shown comes back with the next request."""
    return _CARRIER + base64.b64encode(thinking.encode()).decode()


def _carried(signature: str | None) -> str:
    if not (signature and signature.startswith(_CARRIER)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIER), validate=True).decode()
    except ValueError:
        raise ValidationError("the `signature` of a thinking block is damaged", param="messages") from None


def _add(conversation: Conversation, message: UserMessage | AssistantMessage | SystemMessage, where: str) -> None:
    if isinstance(message, SystemMessage):
        conversation.instruct([_without_billing(block.text) for block in _blocks(message.content)])
    elif isinstance(message, AssistantMessage):
        conversation.say(
            "assistant", [block.text for block in _blocks(message.content) if isinstance(block, TextBlock)]
        )
        for block in _blocks(message.content):
            if isinstance(block, ThinkingBlock):
                conversation.think(block.thinking or _carried(block.signature))
            elif isinstance(block, ToolUseBlock):
                conversation.call(block.id, block.name, block.input)
    else:
        said: list[Piece] = []
        for index, each in enumerate(_blocks(message.content)):
            place = f"{where}[{index}]"
            if isinstance(each, ToolResultBlock):
                pieces = _all_pieces(each.content or [], f"{place}.content")
                conversation.result(each.tool_use_id, ["Error:", *pieces] if each.is_error else pieces, place)
            else:
                said += _pieces(each, place)
        if said or not message.content:  # after the results, which must follow their calls
            conversation.say("user", said)


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text


def _blocks(content: str | Sequence[Block]) -> Sequence[Block | TextBlock]:
    return [TextBlock(content)] if isinstance(content, str) else content


def _all_pieces(content: str | Sequence[ContentBlock], where: str) -> list[Piece]:
    return [piece for index, block in enumerate(_blocks(content)) for piece in _pieces(block, f"{where}[{index}]")]


def _pieces(block: ContentBlock, where: str) -> list[Piece]:
    match block:
        case TextBlock(text):
            return [text]
        case ImageBlock(Base64Source(data)):  # its `media_type` is not needed: the content tells
            return [medium("image", f"data:;base64,{data}", where)]
        case ImageBlock(UrlSource(url)):
            return [medium("image", url, where)]
        case SearchResultBlock(source, title, content):
            return [title, source, *(each.text for each in content)]
        case ToolReferenceBlock(name):  # deferred tools are in the prompt like the rest
            return [f"The tool {name} is available."]
        case DocumentBlock(TextSource(content) | ContentSource(content), title, context):
            return [title or "", context or "", *_all_pieces(content, f"{where}.source.content")]
    raise ValidationError(
        f"`{where}` is a PDF, which is not supported", param="messages", hint="send its text, or its pages as images"
    )


def _function(tool: MessagesTool, where: str) -> Json:
    if tool.type not in (None, "custom"):
        raise ValidationError(
            f"`{where}` has the type {quote(tool.type)}, and only Anthropic's models have that tool",
            param="tools",
            hint="describe it with an `input_schema`, and run it in the client",
        )
    if tool.input_schema is None:
        raise ValidationError(f"`{where}` has no `input_schema`", param="tools")
    return function(tool.name, tool.description, tool.input_schema, strict=tool.strict)

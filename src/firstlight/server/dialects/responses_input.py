"""The items that make up a conversation in the Responses protocol."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from firstlight.exceptions import ValidationError
from firstlight.server.dialects.conversation import Conversation, Piece, medium
from firstlight.server.dialects.responses_store import ResponseStore
from firstlight.server.dialects.responses_tools import CUSTOM_KEY, convert, flat_name
from firstlight.server.wire import Json


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(InputText, tag="output_text"):
    pass


class PlainText(InputText, tag="text"):
    pass


class Refusal(Struct, tag="refusal"):
    refusal: str


class InputImage(Struct, tag="input_image"):
    image_url: Annotated[str, Meta(min_length=1)]  # there are no uploaded files for a `file_id` to name


Content = str | list[InputText | OutputText | PlainText | Refusal | InputImage]


class Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Thought(Struct):
    text: str


class ReasoningItem(Struct, tag="reasoning"):
    content: list[Thought] | None = None
    summary: list[Thought] | None = None


class FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: Content


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


class Reference(Struct):
    id: str


Item = Message | ReasoningItem | FunctionCall | CustomCall | FunctionOutput | CustomOutput


def resolve(given: str | list[Json], store: ResponseStore) -> list[Json]:
    """`input` as items that each have a type, with what a reference names in its place."""
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    items, stored, named = [], dict[str, Json](), set[str]()
    for index, item in enumerate(given):
        kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
        if kind != "item_reference":
            items.append(item | {"type": kind})
            continue
        name = convert(item, Reference, f"input[{index}]").id
        if name in named:  # or a small request could stand for any amount of text
            raise ValidationError(f"`input[{index}]` refers to the same item as an earlier one", param="input")
        named.add(name)
        if name not in stored:
            stored |= store.outputs_around(name)
        items.append(stored[name])
    return items


def add_item(conversation: Conversation, given: Json, where: str) -> None:
    match convert(given, Item, where):
        case Message("system" | "developer", content):
            conversation.instruct(_pieces(content, f"{where}.content"))
        case Message(role, content):
            conversation.say(role, _pieces(content, f"{where}.content"))
        case ReasoningItem(content, summary):
            conversation.think("\n".join(thought.text for thought in content or summary or ()))
        case FunctionCall(call_id, name, arguments, namespace):
            conversation.call(call_id, flat_name(name, namespace), arguments)
        case CustomCall(call_id, name, text, namespace):
            conversation.call(call_id, flat_name(name, namespace), {CUSTOM_KEY: text})
        case FunctionOutput(call_id, output):
            conversation.result(call_id, _pieces(output, f"{where}.output"), where)


def _pieces(content: Content, where: str) -> list[Piece]:
    pieces: list[Piece] = []
    for index, part in enumerate([InputText(content)] if isinstance(content, str) else content):
        if isinstance(part, InputImage):
            pieces.append(medium("image", part.image_url, f"{where}[{index}]"))
        else:
            pieces.append(part.refusal if isinstance(part, Refusal) else part.text)
    return pieces

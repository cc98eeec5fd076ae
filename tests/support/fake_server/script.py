"""The replies and faults that a test can script."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ScriptedReply:
    """A successful reply.

    Attributes:
        text: The assistant's text.
        calls: Tool calls as (name, arguments). String arguments are sent verbatim in the API
            formats that encode arguments as text. On Anthropic, the name "computer.NAME" is a call
            of the computer toolset. On Responses, "computer_call" has that item's fields.
        reasoning: Reasoning text, which is sent with a signature. OpenAI's Chat API omits it.
        image: The bytes of a generated image. The Anthropic format does not support one.
        stop: The stop reason. `max_tokens` and `refusal` are translated to the API format's
            terms, and any other value is sent verbatim.
        commentary: On Responses, a message with the phase "commentary" that precedes `text`.
        extra_block: A content block, output item or part that is sent verbatim after `text`.
        continuation_token: On Gemini, the token that continues this reply.
    """

    text: str = ""
    calls: Sequence[tuple[str, dict | str]] = ()
    reasoning: str | None = None
    image: bytes | None = None
    stop: str | None = None
    commentary: str | None = None
    extra_block: dict | None = None
    continuation_token: str | None = None


@dataclass(frozen=True)
class VerbatimReply:
    """A response body that is sent unchanged: an event stream as text, or JSON data."""

    body: str | dict


@dataclass(frozen=True)
class ErrorReply:
    """An error in the vendor's format. With `status=200`, it is sent as an event mid-stream."""

    status: int = 500
    message: str = "The server had an error while processing your request."
    headers: dict[str, str] = field(default_factory=dict)
    code: str | None = None


@dataclass(frozen=True)
class TruncatedReply:
    """The first `after_fraction` of `reply`, without its terminal event.

    The HTTP body ends normally unless `abort` is set, which closes the connection instead.
    """

    after_fraction: float = 0.5
    reply: str | ScriptedReply = (
        "This sentence was on its way to a full stop when the line went dead."
    )
    abort: bool = False


@dataclass(frozen=True)
class StalledReply:
    """Sends the partial reply `after`, if any, and then nothing until the client disconnects."""

    after: TruncatedReply | None = None


def make_minimal_instance(schema, root=None):
    """Return the smallest value that is valid for `schema`. References resolve against `root`."""
    root = root or schema
    if not isinstance(schema, dict):
        return None
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return make_minimal_instance(target, root)
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return None if {"type": "null"} in options else make_minimal_instance(options[0], root)
    schema_type = schema.get("type", "object")
    match schema_type[-1] if isinstance(schema_type, list) else schema_type:
        case "object":
            fields = schema.get("properties", {})
            return {
                key: make_minimal_instance(fields[key], root) for key in schema.get("required", ())
            }
        case "array":
            items = [schema.get("items")] * schema.get("minItems", 0)
            return [make_minimal_instance(item, root) for item in schema.get("prefixItems", items)]
        case "string":
            dates = {"date": "2000-01-01", "date-time": "2000-01-01T00:00:00Z"}
            return dates.get(schema.get("format"), "ok".ljust(schema.get("minLength", 0), "k"))
        case "integer" | "number":
            return schema.get("minimum", schema.get("exclusiveMinimum", -1) + 1)
        case "boolean":
            return False
    return None

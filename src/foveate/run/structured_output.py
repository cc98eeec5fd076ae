"""Structured output: the schema that the model receives, and the value parsed from its answer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model

from foveate.core.citations import iter_citations
from foveate.core.entries import CitationCheck
from foveate.core.errors import OutputError
from foveate.tools.signature import UntitledSchema, format_validation_error

_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*)```", re.S | re.I)


@dataclass(frozen=True, slots=True)
class StructuredOutput:
    """Vendors enforce a schema only if its root is an object, so any other is wrapped in one."""

    schema: dict[str, Any]
    parse_json: Callable[[str], Any]
    """Returns the unwrapped value, or raises `ValueError` with the violations."""

    @property
    def has_citations(self) -> bool:
        schemas = [self.schema, *self.schema.get("$defs", {}).values()]
        properties = (s.get("properties", ()) for s in schemas if isinstance(s, dict))
        return any({"media_id", "quote"} <= {*names} for names in properties)

    def parse(self, answer: str, checks: Sequence[CitationCheck] = ()) -> Any:
        """Parse `answer`, and mark its citations with the results in `checks`."""
        value = self._parse_answer(answer)
        for index, citation in enumerate(iter_citations(value) if self.has_citations else ()):
            citation.verified = index < len(checks) and checks[index].is_verified
        return value

    def _parse_answer(self, answer: str) -> Any:
        fence = None if answer.lstrip().startswith("{") else _CODE_FENCE.search(answer)
        try:
            return self.parse_json(fence[1] if fence else answer)
        except ValidationError as error:
            problems = format_validation_error(error)
        except ValueError as error:
            problems = str(error)
        raise OutputError(f"The answer does not fit the schema. {problems}")


def create_structured_output(output_type: Any) -> StructuredOutput | None:
    """Return the output for a type or a JSON Schema, or None if the answer is plain text."""
    if output_type in (None, str):
        return None
    if isinstance(output_type, dict):
        from foveate.run.json_schema import JsonSchemaParser  # jsonschema is slow to import.

        parser = JsonSchemaParser(output_type)
        return StructuredOutput(parser.schema, parser.parse_json)
    adapter: TypeAdapter[Any] = TypeAdapter(output_type)
    if "properties" in adapter.json_schema():
        schema = adapter.json_schema(schema_generator=UntitledSchema)
        return StructuredOutput(schema, adapter.validate_json)
    adapter = TypeAdapter(create_model("Answer", value=(output_type, ...)))
    schema = adapter.json_schema(schema_generator=UntitledSchema)
    return StructuredOutput(schema, lambda text: adapter.validate_json(text).value)

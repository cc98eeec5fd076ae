"""Derives a JSON schema from a tool function, and validates a model's arguments against it."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from foveate.core.attachments import Attachment, File
from foveate.tools.context import ToolCallContext


class InvalidArgumentsError(Exception):
    """A tool call has invalid arguments. The model receives the message and can call again."""


class UntitledSchema(GenerateJsonSchema):
    """Omits field titles, which only repeat the field names and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """The parameters of a tool function, read from its type hints and docstring.

    Args:
        function: A function, method, `functools.partial` or callable object.

    Attributes:
        name: The name of the function.
        description: The function's docstring, without sections such as `Args`.
        schema: The JSON schema of the arguments that the model supplies.

    Raises:
        TypeError: A parameter is positional-only or variadic.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        unwrapped = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        doc = docstring_parser.parse(inspect.getdoc(unwrapped) or "")
        self.description = (doc.description or "").strip()
        descriptions = {param.arg_name: param.description for param in doc.params}
        annotated = unwrapped if inspect.isroutine(unwrapped) else type(unwrapped).__call__
        hints = get_type_hints(annotated, include_extras=True)
        self._context_parameter: str | None = None
        self._parameter_by_field: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for index, (name, param) in enumerate(inspect.signature(function).parameters.items()):
            hint = hints.get(name, Any)
            if param.kind not in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY):
                raise TypeError(
                    f"Parameter {name!r} of tool {self.name!r} is {param.kind.description}. "
                    "Declare each tool parameter so that it can be passed by name."
                )
            if any(ToolCallContext in (h, get_origin(h)) for h in (hint, *get_args(hint))):
                self._context_parameter = name
            elif (index, name) != (0, "self"):
                # An alias permits names such as `json` and `_id`, which pydantic fields cannot use.
                self._parameter_by_field[f"field{index}"] = name
                hint = Annotated[hint, Field(alias=name)]
                if descriptions.get(name):
                    hint = Annotated[hint, Field(description=descriptions[name])]
                fields[f"field{index}"] = (
                    hint,
                    ... if param.default is param.empty else param.default,
                )
        self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
        self.schema = self._model.model_json_schema(schema_generator=UntitledSchema)
        del self.schema["title"]

    async def bind_arguments(self, context: ToolCallContext) -> dict[str, Any]:
        """Return the keyword arguments for a call, with attachments in place of their ids.

        Raises:
            InvalidArgumentsError: `context.params` does not match the schema.
            LookupError: An attachment is unknown, purged or blocked by a guardrail.
        """
        attachments_by_id: dict[str, Attachment | None] = {}

        def resolve_id(expected_type: type[Attachment], id: str) -> Attachment | None:
            loaded = attachments_by_id.setdefault(id, None)
            if loaded and not isinstance(loaded, expected_type):
                if expected_type is not File:
                    raise ValueError(f"{id} is not of the kind {expected_type.__name__}")
                return File(
                    loaded.data, media_type=loaded.media_type, name=loaded.name, ref=loaded.ref
                )
            return loaded

        # Validators cannot await, so the first pass collects the ids and the second resolves them.
        arguments = self._validate_params(context.params, resolve_id)
        if attachments_by_id:
            for id in attachments_by_id:
                attachments_by_id[id] = await context.attachments.load_attachment(id)
            arguments = self._validate_params(context.params, resolve_id)
        return arguments | ({self._context_parameter: context} if self._context_parameter else {})

    def validate_arguments(self, params: dict[str, Any]) -> None:
        """Validate the arguments of a client or human tool, without loading attachments.

        Raises:
            InvalidArgumentsError: `params` does not match the schema.
        """
        self._validate_params(params, lambda expected_type, id: None)

    def _validate_params(
        self, params: dict[str, Any], resolve_id: Callable[..., Any]
    ) -> dict[str, Any]:
        try:
            values = self._model.model_validate(params, context=resolve_id)
        except ValidationError as error:
            raise InvalidArgumentsError(
                f"Invalid arguments. {format_validation_error(error)}"
            ) from None
        return {name: getattr(values, field) for field, name in self._parameter_by_field.items()}


def format_validation_error(error: ValidationError) -> str:
    """List the first ten errors by location, omitting inputs, which may be private or large."""
    problems = error.errors(include_input=False)[:10]
    return " ".join(f"{'.'.join(map(str, p['loc'])) or 'value'}: {p['msg']}." for p in problems)

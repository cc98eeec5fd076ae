"""A reference to a page of an attachment, for use inside an `output_type`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema


class Citation(BaseModel):
    """A quote from one page of an attachment.

    foveate checks that the quote is on that page, and asks the model to correct it otherwise.

    Attributes:
        media_id: The id of the attachment.
        page: The page number, counted from 1.
        quote: The quoted text.
        verified: Whether foveate found the quote in the page's text. It is False if the page has
            no text to check, as in a scan, or if the quote includes struck-out or deleted text.
            The model can neither see nor set it.
    """

    model_config = ConfigDict(
        defer_build=True,  # Building the validator would slow down every import.
        json_schema_extra={"description": "A quote from one page of an attachment."},
    )

    media_id: Annotated[str, Field(description="The attachment's id.")]
    page: Annotated[int, Field(description="The page's position in the file, counted from 1.")]
    quote: Annotated[str, Field(description="Consecutive words, copied exactly from that page.")]
    verified: SkipJsonSchema[bool] = False


def iter_citations(value: Any) -> Iterator[Citation]:
    """Yield the citations at any depth of a parsed answer, in order."""
    if isinstance(value, Citation):
        yield value
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iter_citations(item)

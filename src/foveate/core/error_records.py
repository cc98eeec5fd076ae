"""The stored form of the error that ended a run, from which an equal error can be raised again."""

from typing import Any

import msgspec

from foveate.core import errors
from foveate.core.errors import FoveateError, Refusal


class ErrorRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The public class name and attributes of a `FoveateError`."""

    type: str
    attributes: dict[str, Any] = {}


def make_error_record(error: BaseException) -> ErrorRecord | None:
    if not isinstance(error, FoveateError):
        return None
    name = next(c.__name__ for c in type(error).__mro__ if getattr(errors, c.__name__, None) is c)
    storable_types = (str, int, float, tuple, Refusal)
    attributes = {k: v for k, v in vars(error).items() if isinstance(v, storable_types)}
    return ErrorRecord(name, msgspec.to_builtins(attributes, enc_hook=str))


def restore_error(record: ErrorRecord | None, message: str, run_id: str) -> FoveateError:
    """Without a record, as for an exception from the application's code, use the base class."""
    if record is None:
        return FoveateError(message, run_id=run_id)
    attributes = {k: tuple(v) if isinstance(v, list) else v for k, v in record.attributes.items()}
    if "refusal" in attributes:
        attributes["refusal"] = msgspec.convert(attributes["refusal"], Refusal)
    error_class: type[FoveateError] = getattr(errors, record.type, FoveateError)
    return error_class(message, **attributes | {"run_id": run_id})

"""A grammar, from the fields that the server and a batch job's rows take."""

from collections.abc import Mapping
from typing import Any

from kvfork.params import StructuredOutputsParams

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "disable_any_whitespace")


def grammar_of(
    response_format: object, structured_outputs: object
) -> StructuredOutputsParams | None:
    """OpenAI's field, or vLLM's."""
    grammars = []
    for name, read, given in (
        ("response_format", _from_openai, response_format),
        ("structured_outputs", _from_vllm, structured_outputs),
    ):
        try:
            if not isinstance(given, Mapping | None):
                raise TypeError(f"expected an object, not {type(given).__name__}")
            grammars.append(read(given) if given else None)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
    if all(grammars):
        raise ValueError("response_format and structured_outputs both give a grammar: give one")
    return grammars[0] or grammars[1]


def _from_openai(given: Mapping[str, object]) -> StructuredOutputsParams | None:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return StructuredOutputsParams(json=schema)
        case {"type": "json_schema"}:
            raise ValueError('"json_schema" must be an object with a "schema"')
    raise ValueError(f'"type" must be text, json_object or json_schema, not {given.get("type")!r}')


def _from_vllm(given: Mapping[str, object]) -> StructuredOutputsParams | None:
    asked: dict[str, Any] = {k: v for k, v in given.items() if v is not None and v is not False}
    for name in asked.keys() - _KINDS:
        raise ValueError(f"{name!r} is not supported, only {', '.join(_KINDS)}")
    return StructuredOutputsParams(**asked) if asked else None

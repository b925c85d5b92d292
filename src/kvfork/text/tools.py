"""The tools that a chat offers, and which calls it allows."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from kvfork.arguments.checks import flag

Json = dict[str, Any]

MAX_TOOLS = 1024
_NOT_IN_NAMES = frozenset('"\\<>{}')  # A reply's format could not tell where such a name ends.


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json  # A JSON schema.
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    tools: Mapping[str, Tool]  # Those that may be called.
    required: bool = False
    parallel: bool = True
    or_grammar: bool = False  # The reply is calls, or else an answer in a grammar of the user's.

    @property
    def enforced(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools.values())

    @property
    def exact(self) -> bool:
        """A grammar holds the calls to the notation, so they need not be read with any leniency."""
        return self.enforced or self.or_grammar


def tool_use(tools: object, choice: object = "auto", parallel: object = True) -> ToolUse:
    """From the OpenAI API's `tools`, `tool_choice` and `parallel_tool_calls`."""
    offered, parallel = _offered(tools), flag("parallel_tool_calls", parallel)
    if choice is None or choice in ("auto", "none"):
        return ToolUse({} if choice == "none" else offered, False, parallel)
    if choice == "required":
        if not offered:
            raise ValueError('tool_choice is "required", but there are no tools')
        return ToolUse(offered, True, parallel)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        return _allowed(choice.get("allowed_tools", choice), offered, parallel)
    if (name := _name_in(choice)) not in offered:
        raise ValueError(
            f'tool_choice must be "auto", "none", "required" or name one of the tools '
            f"{list(offered)[:20]}, not {choice!r}"
        )
    return ToolUse({name: offered[name]}, True, False)


def described(tool: Any) -> Any:
    """A Python function as OpenAI's object for it, and any other tool as it is."""
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        return tool
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' errors have no common base.
        raise ValueError(f"has no schema: {error}") from None


def filled_in(tool: Any) -> Json:
    """With all that a template might look for."""
    function = (tool := described(tool)).get("function", tool)
    parameters = _filled_schema({"type": "object", **(function.get("parameters") or {})})
    fields = {"description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": {**function, **fields}}


def load_json(text: str) -> Any:
    """Only what can be sent on as JSON: no NaN, no infinity and no lone surrogate."""
    try:
        value = json.loads(text, strict=False)  # Models write line breaks in strings.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def _filled_schema(given: object) -> Json:
    schema = {k: v for k, v in given.items() if v is not None} if isinstance(given, Mapping) else {}
    schema.setdefault("description", "")
    if schema.get("type") == "object" or "properties" in schema:
        members = schema.get("properties", {}).items()
        schema["properties"] = {name: _filled_schema(one) for name, one in members}
        schema.setdefault("required", [])
    if schema.get("type") == "array" or "items" in schema:
        schema["items"] = _filled_schema(schema.get("items"))
    return schema


def _name_in(choice: object) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else ""


def _allowed(given: object, offered: dict[str, Tool], parallel: bool) -> ToolUse:
    """The template still shows all tools, so the prompt's cache lasts when this changes."""
    fields = given if isinstance(given, Mapping) else {}
    mode, listed = fields.get("mode", "auto"), fields.get("tools")
    if mode not in ("auto", "required") or not isinstance(listed, list | tuple):
        raise ValueError(
            'tool_choice: allowed_tools needs a "mode" of "auto" or "required", and a list of '
            '"tools"'
        )
    names = set()
    for one in listed:
        if (name := _name_in(one)) in offered:
            names.add(name)
        elif not isinstance(one, Mapping) or one.get("type", "function") == "function":
            raise ValueError(
                f"tool_choice allows {one!r}, which names none of the tools {list(offered)[:20]}"
            )
    if mode == "required" and not names:
        raise ValueError("tool_choice requires a call, but allows none of the tools")
    return ToolUse({n: offered[n] for n in offered if n in names}, mode == "required", parallel)


def _offered(tools: object) -> dict[str, Tool]:
    if not isinstance(tools, list | tuple | None):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    if len(tools or ()) > MAX_TOOLS:
        raise ValueError(f"tools has {len(tools or ())} entries, and the limit is {MAX_TOOLS}")
    offered: dict[str, Tool] = {}
    for index, given in enumerate(tools or ()):
        try:
            tool = _tool(given)
        except ValueError as error:
            raise ValueError(f"tools: tool {index} {error}") from None
        if tool and offered.setdefault(tool.name, tool) != tool:
            raise ValueError(f"tools: two are named {tool.name!r}")
    return offered


def _tool(given: Any) -> Tool | None:
    given = described(given)
    if not isinstance(given, Mapping):
        raise ValueError(f"must be a dict or a function, not {type(given).__name__}")
    function = given.get("function", given)
    if given.get("type", "function") != "function" and "name" not in function:
        return None  # One of the model's own, which only its template knows.
    name = function.get("name") if isinstance(function, Mapping) else None
    if not name or not isinstance(name, str):
        raise ValueError('must be a function with a "name"')
    if not name.isprintable() or not _NOT_IN_NAMES.isdisjoint(name):
        raise ValueError(f"has a name that no call could spell: {name!r}")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, Mapping):
        raise ValueError('must have a JSON schema as its "parameters"')
    return Tool(name, dict(parameters), function.get("strict") is True)

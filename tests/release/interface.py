"""The package's public names as plain data, with no annotations."""

import dataclasses
import inspect
from importlib import import_module
from typing import is_typeddict

MODULES = ("kvfork", "kvfork.compat.vllm", "kvfork.compat.trl")


def parameters_of(function):
    """Each is a name, a kind, and the repr of its default or None."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]


def fields_of(kind):
    """As `parameters_of`, with what a default factory makes in place of its placeholder."""
    made = {
        field.name: repr(field.default_factory())
        for field in dataclasses.fields(kind)
        if field.default_factory is not dataclasses.MISSING
    }
    return [[name, how, made.get(name, default)] for name, how, default in parameters_of(kind)]


def members_of(kind):
    """The parameters of each method, and None for each other member."""
    names = [name for name in dir(kind) if not name.startswith("_")]
    members = {name: getattr(kind, name) for name in names}
    return {name: parameters_of(m) if callable(m) else None for name, m in members.items()}


def describe():
    names = {}
    for module in MODULES:
        for name in import_module(module).__all__:
            value = getattr(import_module(module), name)
            names |= _describe(f"{module}.{name}".removeprefix("kvfork."), value)
    return names


def _describe(name, value):
    if is_typeddict(value):
        return {f"{name}[{key}]": None for key in value.__annotations__}
    if dataclasses.is_dataclass(value):
        names = {name: fields_of(value)}
    else:  # Only an `LLM` makes a branch, so its constructor is not public.
        names = {name: None if name == "Branch" else parameters_of(value)}
    members = members_of(value) if inspect.isclass(value) else {}
    return names | {f"{name}.{member}": how for member, how in members.items()}

"""Pickles jobs without what a worker has of its own: the tokenizer, grammars and branches."""

import copyreg
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import Tensor

from kvfork.backends.classifier import Classifier
from kvfork.client.client import Client
from kvfork.engine.job import Job, Start
from kvfork.engine.sequence import TokenSequence
from kvfork.params import BeamSearchParams, SamplingParams, StructuredOutputsParams
from kvfork.sampling.resolved import ResolvedParams
from kvfork.structured.matcher import Matcher
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tokens import Tokens


@dataclass(frozen=True)
class Site:
    """Where jobs are unpickled. A pickle names these methods, and they are bound as it is read."""

    client: Client
    starts: Sequence[Start]  # The worker's own, for those that the `Packer` was given.
    invoke: Callable[..., Any]

    def tokenizer(self) -> Tokenizer:
        return self.client.tokenizer

    def classifier(self) -> Classifier | None:
        return self.client.classifier

    def resolved(self, params: SamplingParams) -> ResolvedParams:
        return self.client.limits.resolve(params)

    def matcher(
        self, grammar: StructuredOutputsParams, salt: str | None, tokens: list[int]
    ) -> Matcher:
        first = self.client.limits.compiler.compile(grammar, salt)
        return first.follow(tokens)[1] if tokens else first

    def tokens(self, start: int) -> Tokens:
        return self.starts[start].tokens

    def branch(self, start: int | None) -> TokenSequence | None:
        """One that the worker does not have is as good as freed."""
        if start is not None:
            return self.starts[start].branch
        freed = TokenSequence(Tokens([0]))
        freed.released = True
        return freed

    def function(self, number: int) -> Callable[..., Any]:
        return partial(self.invoke, number)

    def unpack(self, data: bytes) -> list[Job]:
        jobs: list[Job] = _Unpacker(data, self).load()
        return jobs


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, site: Site) -> None:
        super().__init__(io.BytesIO(data))
        self._site = site

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.startswith("Site."):
            return getattr(self._site, name.removeprefix("Site."))
        return super().find_class(module, name)


@dataclass(frozen=True)
class _Lent:
    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Site.function, (self.number,)


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self._file = file

    def bytes_of(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # A copy, or a row would take all of its matrix along.
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def pack(value: object) -> bytes:
    """Of plain data and tensors, which arrive on the host."""
    return _Pickler().bytes_of(value)


class Packer(_Pickler):
    """For the jobs of one task."""

    def __init__(self, starts: Sequence[Start]) -> None:
        super().__init__()
        self.functions: list[Callable[..., Any]] = []  # Those that it has lent.
        self.has_grammars = False
        self._tokens = {start.tokens: at for at, start in enumerate(starts)}
        self._branches = {start.branch: at for at, start in enumerate(starts)}

    def lend(self, function: Callable[..., Any]) -> Any:
        self.functions.append(function)
        return _Lent(len(self.functions) - 1)

    def reducer_override(self, value: Any) -> Any:
        match value:
            case Tokens() if value in self._tokens:
                return Site.tokens, (self._tokens[value],)
            case Tokens():
                return Tokens, (value.ids(), None, None, value.salt, value.lora)
            case TokenSequence():
                return Site.branch, (self._branches.get(value),)
            case Tokenizer():
                return Site.tokenizer, ()
            case Classifier():
                return Site.classifier, ()
            case ResolvedParams():
                return Site.resolved, (value.params,)
            case SamplingParams():
                return _as_known(
                    value, logits_processors=tuple(map(self.lend, value.logits_processors))
                )
            case BeamSearchParams() | StructuredOutputsParams():
                return _as_known(value)
            case str() | int() | float() | dict() | list() if not _is_ours(type(value)):
                return _as_builtin(value)
            case Matcher():
                self.has_grammars = True
                return Site.matcher, value.recipe()
        return super().reducer_override(value)


def _is_ours(kind: type) -> bool:
    """A user's class, such as an Enum in a script, may be known to no other process."""
    return kind.__module__.partition(".")[0] in ("kvfork", "builtins", "collections")


def _as_known(params: object, **changed: object) -> tuple[Any, ...]:
    kind: Any = next(filter(_is_ours, type(params).__mro__))
    values = {field.name: getattr(params, field.name) for field in fields(kind)} | changed
    return copyreg._reconstructor, (kind, object, None), values  # type: ignore[attr-defined]


def _as_builtin(value: Any) -> tuple[Any, ...]:
    kind = next(one for one in (str, int, float, dict, list) if isinstance(value, one))
    return kind, (str.__str__(value) if kind is str else kind(value),)  # `str` names an Enum.

"""Prompts to checked token ids, and token ids to text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerBase

from kvfork.arguments.checks import integer
from kvfork.text.fitting import render_whole
from kvfork.text.messages import Message as Message
from kvfork.text.messages import adapted, check_messages, for_template
from kvfork.text.replies.choice import format_of
from kvfork.text.replies.format import ReplyFormat
from kvfork.text.template import with_date
from kvfork.text.tools import Json, filled_in

Prompt = str | Sequence[int]
Side = Literal["left", "right"] | None

_CHARACTERS_PER_TOKEN = 8  # More than most text has, so that most is tokenised only once.
_FEW_TOKENS = 12


class TooLongError(ValueError):
    """More tokens than the model's context or the pool holds."""


def as_list(value: Any) -> Any:
    """An array or a tensor as a list; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _after(bos: list[int], tokens: list[int]) -> list[int]:
    """A text may spell out its own."""
    return tokens if not tokens or tokens[: len(bos)] == bos else bos + tokens


class Tokenizer:
    """A model's tokenizer, `hf`, with checks. A model may have none, and then takes only ids."""

    def __init__(
        self,
        hf: PreTrainedTokenizerBase | None,
        vocab: int,
        context: int | None = None,
        *,
        judges: bool = False,
    ) -> None:
        """A model that `judges` replies writes none, so no turn is opened for it after one."""
        self.hf = hf
        self.vocab = vocab
        self._context = context
        self._judges = judges
        added = hf.added_tokens_decoder if hf is not None else {}
        self.special_tokens = {t.content: i for i, t in added.items() if t.special and i < vocab}
        self.special_ids = frozenset(self.special_tokens.values())

    def dated(self, date: datetime) -> "Tokenizer | None":
        """One whose template takes this for the time. None if it never asks."""
        hf = with_date(self.hf, date) if self.hf is not None else None
        return None if hf is None else Tokenizer(hf, self.vocab, self._context, judges=self._judges)

    def encode(self, prompt: Prompt, *, start: bool) -> list[int]:
        """The `start` of a sequence gets the tokenizer's BOS, and must not be empty."""
        tokens = as_list(prompt)
        if isinstance(tokens, str):
            tokens = self._tokenize_start(tokens) if start else self._tokenize_more(tokens)
        elif isinstance(tokens, dict) and tokens.keys() & {"prompt", "prompt_token_ids"}:
            raise TypeError(
                "a dict is vLLM's form of a prompt: give its text or its ids alone, or import "
                "from kvfork.compat.vllm"
            )
        elif not isinstance(tokens, list | tuple | range):
            raise TypeError(f"expected text or a list of token ids, not {type(prompt).__name__}")
        if start and not tokens:
            raise ValueError("the prompt is empty")
        return self.check(tokens)

    def encode_whole(
        self, prompt: Prompt, *, special: bool = True, most: int | None = None, side: Side = None
    ) -> list[int]:
        """Of a prompt that nothing follows, so `special` tokens go after its text too.

        Beyond the `most` tokens, that `side` is cut off. With none, the end is, but for those.
        """
        before, after = self._around if special and isinstance(prompt, str) else ([], [])
        if isinstance(prompt, str):
            tokens = self._tokenize(prompt) if most is None else self._edge(prompt, most, side)
            prompt = _after(before, tokens)
        tokens = self.encode(prompt, start=True)
        if most is None:
            return tokens + after
        if side or most <= len(after):
            return (tokens + after)[-most:] if side == "left" else (tokens + after)[:most]
        return tokens[: most - len(after)] + after

    def encode_beginning(self, text: str) -> list[int]:
        """Of text that follows other text, and may be far longer than the context."""
        most = self._context and _CHARACTERS_PER_TOKEN * self._context - 1
        return self.encode(text[:most], start=False)

    def check(self, tokens: Sequence[Any]) -> list[int]:
        ids = [token if type(token) is int else integer("a token id", token) for token in tokens]
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocab}")
        return ids

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], movable: int | None = None
    ) -> str:
        """A conversation in the chat template, ready for the assistant unless `options` differ.

        Instructions past the first `movable` messages must be shown where they stand.
        """
        check_messages(messages)
        hf, form = self._need_hf(), self.reply_format(options)
        judged = self._judges and messages[-1]["role"] == "assistant"
        opens = not (judged or options.get("continue_final_message"))
        arguments = {"add_generation_prompt": opens, **options}

        tools = options.get("tools")

        def apply(some: list[Json]) -> str:
            template: Any = partial(hf.apply_chat_template, some, tokenize=False)
            try:
                return str(template(**arguments))
            except Exception as error:  # A template may raise anything.
                with suppress(Exception):  # Some count on parts of a tool that are optional.
                    if tools:
                        return str(template(**arguments | {"tools": list(map(filled_in, tools))}))
                raise ValueError(f"the chat template refused the conversation: {error}") from error

        def render(some: list[Json]) -> str:
            return form.render([adapted(message, form) for message in some], tools, apply)

        movable = len(messages) if movable is None else movable
        return render_whole(for_template(messages, form), render, movable)

    def reply_format(self, options: Mapping[str, Any]) -> ReplyFormat:
        hf, given = self._need_hf(), options.get("chat_template")
        if not (hf.chat_template or given):
            raise ValueError("the model has no chat template")
        return format_of(hf.get_chat_template(given, options.get("tools")))

    def encode_chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[int]:
        return self.encode_rendered(self.render(messages, options))

    def encode_rendered(self, text: str) -> list[int]:
        """With no BOS but the one that it spells out, as a template's text does."""
        return self.encode(self._tokenize(text), start=True)

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str:
        """Nothing has text without a tokenizer."""
        if self.hf is None:
            return ""
        # transformers checks a list's items one by one, and an array's not at all.
        ids = np.array(tokens, np.int64) if len(tokens) > _FEW_TOKENS else list(tokens)
        text = self.hf.decode(
            ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )
        return str(text)

    @cached_property
    def byte_fallback(self) -> bool:
        """A bad byte may then spoil whole characters beside it. Byte-level decoders do not."""
        decoder = getattr(getattr(self.hf, "backend_tokenizer", None), "decoder", None)
        return not isinstance(decoder, ByteLevel)

    def _tokenize(self, text: str, *, bounded: bool = True) -> list[int]:
        text.encode()  # Names a lone surrogate, which the tokenizer only calls a bad type.
        if not text:
            return []
        encode = partial(self._need_hf().encode, add_special_tokens=False, verbose=False)
        if self._context and bounded:
            # Megabytes of text take seconds and gigabytes to tokenise, only to be refused. What
            # follows a beginning can change its last few tokens, but not halve their number.
            size = _CHARACTERS_PER_TOKEN * self._context
            while size < len(text):
                if len(encode(text[:size])) > 2 * self._context:
                    raise TooLongError(
                        f"a text of {len(text)} characters needs more than {2 * self._context} "
                        f"tokens, but the model's context holds {self._context}"
                    )
                size *= 2
        return list(encode(text))

    def _edge(self, text: str, most: int, side: Side) -> list[int]:
        """Of enough of a text for its `most` tokens, once that `side` is cut off."""
        size = _CHARACTERS_PER_TOKEN * (most + _FEW_TOKENS)
        while True:
            part = text[-size:] if side == "left" else text[:size]
            tokens = self._tokenize(part, bounded=False)
            if size >= len(text) or len(tokens) > 2 * most + _FEW_TOKENS:
                return tokens
            size *= 2

    def _tokenize_start(self, text: str) -> list[int]:
        """An EOS that the tokenizer puts after a text would end the prompt."""
        tokens = self._tokenize(text)
        return tokens and _after(self._around[0], tokens)

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, and after it."""
        bare, whole = self._tokenize("a"), list(self._need_hf().encode("a"))
        starts = (at for at in range(len(whole)) if whole[at:][: len(bare)] == bare)
        return next(((whole[:at], whole[at + len(bare) :]) for at in starts), ([], []))

    def _tokenize_more(self, text: str) -> list[int]:
        """SentencePiece puts a space before any text; here a line break takes it instead."""
        if text and self._prefixes_space:
            anchor, tokens = self._tokenize("\n"), self._tokenize(f"\n{text}")
            if tokens[: len(anchor)] == anchor:
                return tokens[len(anchor) :]
        return self._tokenize(text)

    @cached_property
    def _prefixes_space(self) -> bool:
        return " " in self.decode(self._tokenize("a") * 2)

    def _need_hf(self) -> PreTrainedTokenizerBase:
        if self.hf is None:
            raise ValueError("the model has no tokenizer: pass one, or use token ids")
        return self.hf

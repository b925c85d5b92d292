"""What a chat template adds to a branch for more messages."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any
from uuid import uuid4

from kvfork.text.locality import REACH, is_local
from kvfork.text.messages import check_messages
from kvfork.text.reader import ChatPrompt, chat_prompt
from kvfork.text.tokenizer import Message, Tokenizer
from kvfork.text.tokens import Tokens
from kvfork.text.tools import ToolUse, tool_use

_OPENING = 64  # Tokens, which tell whether a prompt has opened the reasoning.


@dataclass(frozen=True, eq=False)
class Turn:
    """One time that messages were given. Forks share those that came before theirs."""

    before: "Turn | None" = field(repr=False)
    start: int  # Where the template's tokens for them begin and end.
    stop: int
    messages: tuple[Message, ...]  # Those since the turn before, the reply to that among them.
    count: int  # Of all messages so far.
    opening: tuple[Message, ...]  # The first few of those.

    @classmethod
    def after(
        cls, before: "Turn | None", start: int, stop: int, messages: tuple[Message, ...]
    ) -> "Turn":
        count, opening = (before.count, before.opening) if before else (0, ())
        opening = (opening + messages[:REACH])[:REACH]
        return cls(before, start, stop, messages, count + len(messages), opening)

    def latest(self, count: int) -> list[Message]:
        found: list[Message] = []
        turn: Turn | None = self
        while turn and len(found) < count:
            found += islice(reversed(turn.messages), count - len(found))
            turn = turn.before
        return found[::-1]

    def ends(self) -> list[Message]:
        """All messages so far that a local template could look at."""
        if self.count <= 2 * REACH:
            return self.latest(self.count)
        return [*self.opening, *self.latest(REACH + self.count % 2)]


# A branch that began as text has no history; the template still needs one to go on from.
_NO_TURN = Turn.after(None, 0, 0, ({"role": "user", "content": "?"},))


@dataclass(frozen=True)
class Chat:
    """The conversation of a branch. The tokens after its last turn are the assistant's reply."""

    options: Mapping[str, Any] = field(default_factory=dict)
    last: Turn | None = None
    torn_from: int | None = None  # The start of a turn that the branch ends within.

    def __post_init__(self) -> None:
        if "add_generation_prompt" in self.options:
            raise ValueError("a branch does not take add_generation_prompt: use append or rewind")
        if "continue_final_message" in self.options:
            raise ValueError("continue_final_message needs a conversation")

    @classmethod
    def begin(
        cls, tokenizer: Tokenizer, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> tuple[list[int], "Chat"]:
        """A conversation's tokens, and its chat."""
        lasting = {name: options[name] for name in options if name != "continue_final_message"}
        chat, tokens = cls(lasting), tokenizer.encode_chat(messages, options)
        history, stop = tuple(deepcopy(messages)), len(tokens)
        if options.get("continue_final_message"):  # That message is the reply so far.
            if history[-1]["role"] != "assistant":
                return tokens, replace(chat, torn_from=0)
            if not (history := history[:-1]):
                return tokens, chat
            stop = _common(tokens, tokenizer.encode_chat(history, lasting))
        return tokens, replace(chat, last=Turn.after(None, 0, stop, history))

    @property
    def reply_start(self) -> int | None:
        """None for a branch that began as text, or that ends within a message."""
        return self.last.stop if self.last and self.torn_from is None else None

    def prompt(self, tokenizer: Tokenizer, tokens: Tokens, use: ToolUse) -> ChatPrompt:
        """Of a branch with these tokens, up to where its reply begins."""
        assert self.last
        form, stop = tokenizer.reply_format(self.options), self.last.stop
        if use.tools:
            form.check(use.tools)
        opening = tokenizer.decode(tokens.ids(max(0, stop - _OPENING), stop), skip_special=False)
        return ChatPrompt(tokenizer, tokens.cut(stop), form, form.stage(opening, None), use)

    def rewound(self, length: int) -> "Chat":
        last, start = self.last, self.torn_from
        while last and last.stop > length:
            start, last = last.start, last.before
        return Chat(self.options, last, start if start is not None and start < length else None)

    def add(
        self, tokenizer: Tokenizer, tokens: Tokens, messages: Sequence[Message]
    ) -> tuple[int, list[int], "Chat"]:
        """Returns how many of `tokens` stay, the tokens to append, and the chat after that."""
        check_messages(messages)
        if self.torn_from is not None:
            raise ValueError(
                "the branch was rewound into a message, or goes on with a user's, so no other can "
                "follow it"
            )
        last = self.last or _NO_TURN
        if last.count > 2 * REACH and is_local(tokenizer.reply_format(self.options).template):
            with suppress(ValueError):  # It may refuse what meets where the middle is left out.
                return self._add(tokenizer, tokens, last.ends(), messages)
        return self._add(tokenizer, tokens, last.latest(last.count), messages)

    def _add(
        self,
        tokenizer: Tokenizer,
        tokens: Tokens,
        history: list[Message],
        messages: Sequence[Message],
    ) -> tuple[int, list[int], "Chat"]:
        last = self.last or _NO_TURN
        new: tuple[Message, ...] = tuple(map(dict, messages))
        if last.stop < tokens.length:
            start = keep = tokens.length
            said, closing = list(tokens.ids(last.stop)), next(reversed(tokens))
            reply = self._reply(tokenizer, history, said, messages)
            added = self._after_reply(tokenizer, [*history, reply], messages, closing)
            before, new = self.last, (*(() if self.last else last.messages), reply, *new)
        else:
            start, before, new = last.start, last.before, last.messages + new
            keep, added = self._instead_of_reply(tokenizer, history, messages, tokens)
        return keep, added, replace(self, last=Turn.after(before, start, keep + len(added), new))

    def _reply(
        self,
        tokenizer: Tokenizer,
        history: Sequence[Message],
        said: list[int],
        after: Sequence[Message],
    ) -> Message:
        """With its calls, where the template needs them in order to show their results."""
        form, plain = tokenizer.reply_format(self.options), {"content": tokenizer.decode(said)}
        if not form.results_need_calls or not self.options.get("tools"):
            return {"role": "assistant", **plain}
        prompt = chat_prompt(tokenizer, history, self.options, tool_use(self.options["tools"]))
        message = prompt.message_of(said)
        # Some templates name a result by its call's id, which the branch's user has not seen.
        ids = (one.get("tool_call_id") for one in after if one["role"] == "tool")
        for call, identifier in zip(message.get("tool_calls", ()), ids, strict=False):
            call["id"] = identifier
        return message

    def _after_reply(
        self,
        tokenizer: Tokenizer,
        history: Sequence[Message],
        messages: Sequence[Message],
        last: int,
    ) -> list[int]:
        # A marker stands for the reply, which the template might trim or respell.
        marker, reply = uuid4().hex, deepcopy(dict(history[-1]))
        form = tokenizer.reply_format(self.options)
        if calls := reply.get("tool_calls"):
            call = calls[0 if form.pairs_results else -1]
            call["function"]["arguments"], reply["content"] = {"marker": marker}, ""
        else:
            reply = {"role": "assistant", "content": marker}
        text = tokenizer.render([*history[:-1], reply, *messages], self.options, len(history))
        _, found, after = text.partition(marker)
        if not found:
            raise ValueError("the chat template drops the assistant's replies")
        if calls:
            after = form.after_calls(after)
        added = tokenizer.encode(after, start=False)
        special = tokenizer.special_tokens
        if last == special.get("<|eom_id|>"):  # Llama ends a turn so when it awaits a result.
            last = special.get("<|eot_id|>", last)
        if last in tokenizer.special_ids and last in added[:2]:  # It closed its own turn.
            return added[added.index(last) + 1 :]
        return added

    def _instead_of_reply(
        self,
        tokenizer: Tokenizer,
        history: Sequence[Message],
        messages: Sequence[Message],
        tokens: Tokens,
    ) -> tuple[int, list[int]]:
        """Nothing was said in the open turn, so the tokens that opened it go."""
        old = tokenizer.encode_chat(history, self.options)
        new = tokenizer.encode_rendered(
            tokenizer.render([*history, *messages], self.options, len(history))
        )
        common = _common(old, new)
        keep = tokens.length - (len(old) - common)
        if keep < 0 or list(tokens.ids(keep)) != old[common:]:
            raise ValueError("the chat template rewrites earlier turns for these messages")
        return keep, new[common:]


def _common(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))

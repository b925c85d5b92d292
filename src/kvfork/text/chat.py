"""What a chat template adds to a branch for more messages."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from kvfork.text.codec import Codec, Message
from kvfork.text.messages import check_messages
from kvfork.text.reader import chat_prompt
from kvfork.text.tokens import Tokens
from kvfork.text.tools import tool_use


@dataclass(frozen=True)
class Turn:
    """One time that messages were given."""

    start: int  # Where the template's tokens for them begin and end.
    stop: int
    history: tuple[Message, ...]  # All messages up to and with these.


# A branch that began as text has no history; the template still needs one to go on from.
_NO_TURN = Turn(0, 0, ({"role": "user", "content": "?"},))


@dataclass(frozen=True)
class Chat:
    """The conversation of a branch. The tokens after its last turn are the assistant's reply."""

    options: Mapping[str, Any] = field(default_factory=dict)
    turns: tuple[Turn, ...] = ()
    torn_from: int | None = None  # The start of a turn that a rewind cut through.

    def __post_init__(self) -> None:
        for name in ("add_generation_prompt", "continue_final_message"):
            if name in self.options:
                raise ValueError(f"a branch does not take {name}: begin a reply with append")

    def rewound(self, length: int) -> "Chat":
        kept = tuple(turn for turn in self.turns if turn.stop <= length)
        start = self.turns[len(kept)].start if len(kept) < len(self.turns) else self.torn_from
        return Chat(self.options, kept, start if start is not None and start < length else None)

    def add(
        self, codec: Codec, tokens: Tokens, messages: Sequence[Message]
    ) -> tuple[int, list[int], "Chat"]:
        """Returns how many of `tokens` stay, the tokens to append, and the chat after that."""
        check_messages(messages)
        if self.torn_from is not None:
            raise ValueError("the branch was rewound into a message, so no other can follow it")
        last = self.turns[-1] if self.turns else _NO_TURN
        history, earlier = last.history, self.turns
        if last.stop < tokens.length:
            start = keep = tokens.length
            said, closing = list(tokens.ids(last.stop)), next(reversed(tokens))
            reply = self._reply(codec, history, said, messages)
            added = self._after_reply(codec, [*history, reply], messages, closing)
            history += (reply,)
        else:
            start, earlier = last.start, earlier[:-1]
            keep, added = self._instead_of_reply(codec, history, messages, tokens)
        turn = Turn(start, keep + len(added), (*history, *map(dict, messages)))
        return keep, added, replace(self, turns=(*earlier, turn))

    def _reply(
        self, codec: Codec, history: Sequence[Message], said: list[int], after: Sequence[Message]
    ) -> Message:
        """With its calls, where the template needs them in order to show their results."""
        form, plain = codec.reply_format(self.options), {"content": codec.decode(said)}
        if form.call.close not in codec.special_tokens or not self.options.get("tools"):
            return {"role": "assistant", **plain}
        prompt = chat_prompt(codec, history, self.options, tool_use(self.options["tools"]))
        message = prompt.message_of(said)
        # Some templates name a result by its call's id, which the branch's user has not seen.
        ids = (one.get("tool_call_id") for one in after if one["role"] == "tool")
        for call, identifier in zip(message.get("tool_calls", ()), ids, strict=False):
            call["id"] = identifier
        return message

    def _after_reply(
        self, codec: Codec, history: Sequence[Message], messages: Sequence[Message], last: int
    ) -> list[int]:
        # A marker stands for the reply, which the template might trim or respell.
        marker, reply = uuid4().hex, deepcopy(dict(history[-1]))
        if calls := reply.get("tool_calls"):
            calls[-1]["function"]["arguments"], reply["content"] = {"marker": marker}, ""
        else:
            reply = {"role": "assistant", "content": marker}
        text = codec.render([*history[:-1], reply, *messages], self.options)
        _, found, after = text.partition(marker)
        if not found:
            raise ValueError("the chat template drops the assistant's replies")
        if calls:
            after = after[after.index(codec.reply_format(self.options).call.close) :]
        added = codec.encode(after, start=False)
        if last in codec.special_ids and last in added[:2]:  # It closed its own turn.
            return added[added.index(last) + 1 :]
        return added

    def _instead_of_reply(
        self,
        codec: Codec,
        history: Sequence[Message],
        messages: Sequence[Message],
        tokens: Tokens,
    ) -> tuple[int, list[int]]:
        """Nothing was said in the open turn, so the tokens that opened it go."""
        old = codec.encode_chat(history, self.options)
        new = codec.encode_chat([*history, *messages], self.options)
        pairs = enumerate(zip(old, new, strict=False))
        common = next((i for i, (a, b) in pairs if a != b), min(len(old), len(new)))
        keep = tokens.length - (len(old) - common)
        if keep < 0 or list(tokens.ids(keep)) != old[common:]:
            raise ValueError("the chat template rewrites earlier turns for these messages")
        return keep, new[common:]

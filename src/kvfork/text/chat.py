"""What a chat template adds to a branch for more messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from kvfork.text.codec import Codec, Message, check_messages
from kvfork.text.tokens import Tokens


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
            added = self._after_reply(codec, history, messages, next(reversed(tokens)))
            history += ({"role": "assistant", "content": codec.decode(tokens.ids(last.stop))},)
        else:
            start, earlier = last.start, earlier[:-1]
            keep, added = self._instead_of_reply(codec, history, messages, tokens)
        turn = Turn(start, keep + len(added), (*history, *map(dict, messages)))
        return keep, added, replace(self, turns=(*earlier, turn))

    def _after_reply(
        self, codec: Codec, history: Sequence[Message], messages: Sequence[Message], last: int
    ) -> list[int]:
        # A marker stands for the reply, which the template might trim or respell.
        marker = uuid4().hex
        reply = {"role": "assistant", "content": marker}
        _, found, after = codec.render([*history, reply, *messages], self.options).partition(marker)
        if not found:
            raise ValueError("the chat template drops the assistant's replies")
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

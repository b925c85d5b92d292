"""A model's tokens, as llguidance sees them."""

import json
import re
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from kvfork.structured.escapes import Escapes
from kvfork.structured.masks import Mask, mask_of
from kvfork.structured.numbers import Numbers
from kvfork.structured.sets import Suspects
from kvfork.structured.spellings import Spellings
from kvfork.text.tokenizer import Tokenizer

# The parser's EOS is a token that no model has, since each request has stop tokens of its own.
_END = "<|end of the grammar|>"
_SPECIAL = b"\xff"  # Among forced bytes, it begins a special token.


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.hf is None:
            raise ValueError("a grammar needs a tokenizer")
        if not hasattr(tokenizer.hf, "backend_tokenizer"):
            kind = type(tokenizer.hf).__name__
            raise ValueError(f"a grammar needs a tokenizer with a tokenizer.json, not a {kind}")
        backend = copy(tokenizer.hf.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([_END])
        end = backend.token_to_id(_END)
        try:
            self.tokenizer = LLTokenizer(backend.to_str(), max(tokenizer.vocab, end + 1), end)
        except ValueError as error:
            raise ValueError(
                f"a grammar needs a tokenizer that can spell any byte: {str(error)[:200]}"
            ) from None
        # The model's vocabulary may be padded past the tokenizer's, or stop short of it.
        self._known = mask_of(range(min(tokenizer.vocab, end)), tokenizer.vocab)
        self._size = min(tokenizer.vocab, end)
        self._spellings = Spellings(self.tokenizer, self._size, 32 * len(self._known))
        self.numbers = Numbers(self.tokenizer, self._spellings.texts)
        self.escapes = Escapes(self._spellings)
        self._special = {
            token.content: number
            for number, token in backend.get_added_tokens_decoder().items()
            if self.tokenizer.is_special_token(number) and number != end
        }
        names = sorted(self._special, key=len, reverse=True)
        self._names = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    @cached_property
    def suspects(self) -> Suspects:
        return Suspects(self._spellings)

    def mask(self, parser: LLMatcher, forced: bytes, tail: bytes | None) -> Mask:
        """The tokens that it can go on with. `tail` is as in `Matcher`."""
        mask = np.frombuffer(parser.compute_bitmask(), np.uint32, len(self._known)) & self._known
        if text := forced.partition(_SPECIAL)[0]:
            mask = self._towards(text, parser, mask)
        if tail is None:
            return mask
        if forbidden := self.numbers.forbidden(tail, parser):
            mask &= ~mask_of(forbidden, 32 * len(mask))
        return self.escapes.allowed(parser, tail, mask)

    def _towards(self, text: bytes, parser: LLMatcher, mask: Mask) -> Mask:
        """llguidance has the tokenizer cut forced text, and trusts that the tokens spell it.

        They do not if it names a special token, is normalised, or has space that a token strips.
        """
        spellings, cut = self._spellings, self.leading_known(self.tokenizer.tokenize_bytes(text))
        pieces = [spellings.texts[token] for token in cut]
        if b"".join(pieces) == text and parser.validate_tokens([_one_of(mask)]):
            return mask
        begins = any(piece and text.startswith(piece) for piece in pieces[:1])
        return mask_of(cut[:1] if begins else spellings.spelt(text[:1]), spellings.vocab)

    def leading_known(self, tokens: Sequence[int]) -> list[int]:
        """Those before the first that the tokenizer lacks."""
        return list(takewhile(lambda token: token < self._size, tokens))

    def split(self, text: str) -> list[str]:
        """Into special tokens, and the text between them."""
        return [piece for piece in self._names.split(text) if piece]

    def has_special(self, text: str) -> bool:
        return bool(self._names.search(text))

    def spelt(self, text: str) -> str:
        """The Lark that matches just this text, in ordinary tokens."""
        return _string(text)

    def literal(self, text: str) -> str:
        """The Lark that matches just this text, in which special tokens may be spelt."""
        pieces = [
            f"<[{self._special[piece]}]>" if piece in self._special else _string(piece)
            for piece in self.split(text)
        ]
        return " ".join(pieces) or '""'


def _one_of(mask: Mask) -> int:
    word = int((mask > 0).argmax())
    return 32 * word + max(0, int(mask[word]).bit_length() - 1)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

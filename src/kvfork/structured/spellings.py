"""The bytes of a model's tokens, and what a parser says to bytes that it has not taken yet."""

import re

from llguidance import LLMatcher, LLTokenizer

from kvfork.structured.masks import Mask, mask_of


class Spellings:
    def __init__(self, tokenizer: LLTokenizer, size: int, vocab: int) -> None:
        self.texts = [
            b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
            for token in range(size)
        ]
        self.vocab = vocab
        self._bytes = {text[0]: token for token, text in enumerate(self.texts) if len(text) == 1}

    def matching(self, pattern: bytes) -> Mask:
        matches = map(re.compile(pattern).fullmatch, self.texts)
        return mask_of((token for token, found in enumerate(matches) if found), self.vocab)

    def takes(self, parser: LLMatcher, text: bytes) -> bool:
        return bool(parser.validate_tokens(self.spelt(text)) == len(text))

    def forced(self, parser: LLMatcher, text: bytes) -> bytes:
        """What must follow the text."""
        parser = parser.deep_copy()
        taken = parser.try_consume_tokens(self.spelt(text))
        return parser.compute_ff_bytes() if taken == len(text) else b""

    def spelt(self, text: bytes) -> list[int]:
        """A token for each byte."""
        return [self._bytes[byte] for byte in text if byte in self._bytes]

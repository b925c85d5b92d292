"""The bytes of single tokens, which logprobs are labelled with."""

import re
from collections.abc import Iterable

from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvfork.text.tokenizer import Tokenizer


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.hf is None:
            raise ValueError("the server needs a model with a tokenizer")
        self.special_ids = tokenizer.special_ids
        self._tokenizer = tokenizer.hf
        self._alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
        # Decoders drop the space that a text begins with, so each token is decoded after this.
        self._anchor = tokenizer.encode("a", start=False)
        self._skip = len(self.join(self._anchor))
        self._known: dict[int, bytes] = {}

    def join(self, tokens: Iterable[int]) -> str:
        """The text of tokens, the special ones too."""
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def pieces(self, tokens: Iterable[int]) -> list[str]:
        """As the vocabulary has them."""
        return list(self._tokenizer.convert_ids_to_tokens(list(tokens)))

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def label(self, token: int) -> str:
        """Its text; or, for part of a character, its bytes as in `bytes:\\xe2\\x80`."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _spell(self, token: int) -> bytes:
        text = self.join([*self._anchor, token])[self._skip :]
        if "\ufffd" in text:
            piece = str(self._tokenizer.convert_ids_to_tokens(token))
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(letter in self._alphabet for letter in piece):
                return bytes(self._alphabet[letter] for letter in piece)
        return text.encode()

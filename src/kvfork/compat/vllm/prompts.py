"""vLLM's forms of a prompt, and its `tokenization_kwargs`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from kvfork.arguments.checks import flag, integer
from kvfork.client.inputs import each
from kvfork.compat.vllm.arguments import pass_over
from kvfork.params import check_salt
from kvfork.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]
    cache_salt: str | None = None
    lora_request: Any = None


class Tokenizing:
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_model_len: int,
        *,
        add_special_tokens: bool = True,
        do_lower_case: bool = False,
        max_length: int | None = None,
        truncation: bool | str | None = None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: str | None = None,
        padding: bool | str | None = None,
        pad_prompt_tokens: int | None = None,
        **others: Any,
    ) -> None:
        pass_over("tokenization_kwargs", others, ["needs_detokenization"])
        for name, value, known in (
            ("truncation", truncation, (True, "longest_first", "do_not_truncate")),
            ("truncation_side", truncation_side, ("left", "right")),
            ("padding", padding, ("max_length", "do_not_pad")),
        ):
            if value and value not in known:
                raise ValueError(f"tokenization_kwargs does not support {name}={value!r}")
        self._special = flag("add_special_tokens", add_special_tokens)
        self._lower = flag("do_lower_case", do_lower_case)
        self._longest = (
            max_model_len if max_length is None else integer("max_length", max_length, 1)
        )
        if truncation:
            truncate_prompt_tokens = None if truncation == "do_not_truncate" else -1
        if padding:
            pad_prompt_tokens = None if padding == "do_not_pad" else -1
        self._kept = self._length("truncate_prompt_tokens", truncate_prompt_tokens)
        self._padded = self._length("pad_prompt_tokens", pad_prompt_tokens)
        if self._kept == max_model_len:
            self._kept -= 1  # Room for one token.
        self._side = truncation_side
        # One with no context, where a text may be cut to fit it.
        self._tokenizer = Tokenizer(tokenizer.hf, tokenizer.vocab) if self._kept else tokenizer

    def prompts(self, given: Any) -> list[Prompt]:
        if not isinstance(given, str | Mapping):
            given = given.tolist() if hasattr(given, "tolist") else list(given)
        single = isinstance(given, str | Mapping) or (given and isinstance(given[0], Integral))
        return each("prompt", self.prompt, [given] if single else given)

    def prompt(self, given: Any) -> Prompt:
        text, salt = given if isinstance(given, str) else None, None
        if isinstance(given, Mapping):
            for name in given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
                if given[name]:
                    raise ValueError(f"kvfork does not support {name}")
            text, salt = given.get("prompt"), check_salt(given.get("cache_salt"))
            given = given.get("prompt_token_ids", text)
        elif isinstance(given, list) and given and isinstance(given[0], Mapping):
            raise TypeError("messages are for llm.chat")
        return Prompt(text, self._tokens(given), salt)

    def _tokens(self, given: Any) -> list[int]:
        tokenizer, start = self._tokenizer, list[int]()
        if isinstance(given, str):
            given = given.lower() if self._lower else given
            bare = tokenizer.encode_rendered(given) if self._kept or not self._special else None
            tokens = tokenizer.encode(given, start=True) if self._special or not bare else bare
            if bare and not self._side:  # vLLM then has the tokenizer cut, which keeps its BOS.
                start = tokens[: len(tokens) - len(bare)]
        else:
            tokens = tokenizer.encode(given, start=True)
        if self._kept and len(tokens) > self._kept:
            rest = max(0, self._kept - len(start))
            left = start + tokens[len(tokens) - rest :]
            tokens = tokens[: self._kept] if self._side == "right" else left
        if len(tokens) < (self._padded or 0):
            if (pad := getattr(tokenizer.hf, "pad_token_id", None)) is None:
                raise ValueError("padding needs a tokenizer with a pad token")
            tokens = tokens + [pad] * ((self._padded or 0) - len(tokens))
        if len(tokens) > self._longest:
            raise ValueError(f"it has {len(tokens)} tokens, and the context holds {self._longest}")
        return tokens

    def _length(self, name: str, given: int | None) -> int | None:
        if given is None:
            return None
        return self._longest if given == -1 else integer(name, given, 1)

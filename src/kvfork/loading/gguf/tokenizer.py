"""A tokenizer from a GGUF file, which has the vocabulary but only names the rules."""

from collections.abc import Mapping
from typing import NamedTuple

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from kvfork.arguments.checks import integer
from kvfork.loading.gguf.header import Header

_SPACE = "▁"
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end token or two. Like llama.cpp, we know the others by their text.
_ENDS = frozenset((
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
))  # fmt: skip
# A separator only comes between two texts, and kvfork never tidies the spaces that it decodes.
_HARMLESS = r"ggml\.(\w+_token_id|add_sep_token|clean_spaces|scores|pre)|huggingface\.json"


class _Rules(NamedTuple):
    """Of a byte-level vocabulary."""

    splits: tuple[str, ...]
    whole_words: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # If the file does not say.
    composes: bool = False  # Likewise: text is put in NFC.


def _split(words: str, digits: str, letters: str = r"\p{L}", trailing: str = r"\r\n") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[{trailing}]*"
    return "|".join((words, digits, symbols, r"\s*[\r\n]+", _SPACES))


_SPACES, _DIGIT, _DIGITS = r"\s+(?!\S)|\s+", r"\p{N}", r"\p{N}{1,3}"
_SUFFIX, _LEAD = "'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS, _MARKED = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+", r"\p{L}\p{M}"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_O200K = _split("|".join(f"{one}(?i:{_SUFFIX})?" for one in _CASED), _DIGITS, trailing=r"\r\n/")
_RULES: Mapping[str, _Rules] = {
    name: rules
    for names, rules in {
        "gpt-2": _Rules((_GPT2,)),
        "smollm starcoder refact command-r": _Rules((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": _Rules((_split(_WORDS, _DIGITS),), True, True),
        "smaug-bpe dbrx": _Rules((_split(_WORDS, _DIGITS),)),
        "qwen2 deepseek-r1-qwen": _Rules((_split(_WORDS, _DIGIT),), composes=True),
        "qwen35": _Rules(
            (_split(f"(?i:{_SUFFIX})|{_LEAD}[{_MARKED}]+", _DIGIT, _MARKED),), composes=True
        ),
        "tekken pixtral": _Rules(
            (_split("|".join(_CASED), _DIGIT, trailing=r"\r\n/"),), True, True
        ),
        "gpt-4o": _Rules((_O200K,)),
    }.items()
    for name in names.split()
}


class Vocabulary:
    """Its end tokens are needed even where the user brings a tokenizer."""

    def __init__(self, header: Header, rows: int) -> None:
        self._architecture = header.architecture
        self._settings = settings = header.settings("tokenizer.")
        self._tokens = settings.items("ggml.tokens", str) if "ggml.tokens" in settings else []
        if (count := len(self._tokens)) > rows:
            raise ValueError(f"it has {count:,} tokens, and embeddings for {rows:,}")
        typed = "ggml.token_type" in settings
        types = settings.items("ggml.token_type", int, count) if typed else []
        whole = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED
        self._added = {at: kind for at, kind in enumerate(types) if kind in whole}
        while types and types[len(self._tokens) - 1] == TokenType.UNUSED and self._tokens:
            self._tokens.pop()  # They only fill the embedding's spare rows.
        self._count = count
        # Like llama.cpp, we take these for control tokens, whatever type the file gives them.
        ends = {token: at for at, token in enumerate(self._tokens) if token in _ENDS}
        for at in ends.values():
            self._added.setdefault(at, TokenType.CONTROL)
        if "<|return|>" in ends:  # Then the other ends only one message of a reply.
            ends.pop("<|end|>", None)
        named = (self._id(name, rows) for name in ("eos", "eot", "eom"))
        self.ends = frozenset({*ends.values(), *(at for at in named if at is not None)})
        key = "ggml.suppress_tokens"
        listed = settings.items(key, int) if key in settings else []
        self.suppressed = frozenset(at for at in listed if 0 <= at < rows)

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        settings = self._settings
        if not self._tokens:
            return None
        # It copies what it is given, which is slow for a full one.
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))
        backend = tokenizer.backend_tokenizer
        kind = settings.typed("ggml.model", str)
        if kind not in ("gpt2", "llama", "gemma4"):
            raise _unknown("model", kind)
        adds_bos = self._bytes(backend) if kind == "gpt2" else self._pieces(backend)
        backend.add_tokens([self._whole(at, kind != "gpt2") for at in self._added])
        named = {name: self._id(key, len(self._tokens)) for name, key in _NAMED.items()}
        if kind == "llama":  # SentencePiece's own.
            named |= {name: at for name, at in (("bos", 1), ("eos", 2)) if named[name] is None}
        for name, at in named.items():
            if at is not None and at < len(self._tokens):
                setattr(tokenizer, f"{name}_token", self._tokens[at])
        around = {
            name: at
            for name, usual in (("bos", adds_bos), ("eos", False))
            if settings.typed(f"ggml.add_{name}_token", bool, usual)
            and (at := named[name]) is not None
        }
        backend.post_processor = TemplateProcessing(
            single=[name for name in ("bos", "$A", "eos") if name in (*around, "$A")],
            special_tokens=[
                {"id": name, "ids": [at], "tokens": [self._tokens[at]]}
                for name, at in around.items()
            ],
        )
        tokenizer.chat_template = self._templates()
        for name in ("remove_extra_whitespaces", "normalizer.lowercase"):
            settings.require(f"ggml.{name}", False)
        settings.check_all_read(_HARMLESS)
        return tokenizer

    def _id(self, name: str, count: int) -> int | None:
        if (key := f"ggml.{name}_token_id") not in self._settings:
            return None
        high = max(count, self._count) - 1
        return integer(f"tokenizer.{key}", self._settings.typed(key, int), 0, high)

    def _bytes(self, backend: Tokenizer) -> bool:
        """Each returns whether a BOS is usual."""
        settings = self._settings
        if not (rules := _RULES.get(name := settings.typed("ggml.pre", str, "default"))):
            raise _unknown("pre", name)
        settings.require("ggml.add_space_prefix", False)
        backend.model = self._model(ignore_merges=rules.whole_words)
        if settings.typed("ggml.normalizer.nfc", bool, rules.composes):
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(split), "isolated") for split in rules.splits]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
        backend.decoder = decoders.ByteLevel()
        return rules.adds_bos

    def _pieces(self, backend: Tokenizer) -> bool:
        """SentencePiece's kind."""
        settings = self._settings
        backend.model = self._model(byte_fallback=True)
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        scheme = settings.require("ggml.metaspace.prepend_scheme", "always", "first", "never")
        if settings.typed("ggml.add_space_prefix", bool, True) and scheme != "never":
            decoding.append(decoders.Strip(" ", 1, 0))
            if scheme == "first":
                backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
            else:
                encoding.append(normalizers.Prepend(_SPACE))
        backend.normalizer = normalizers.Sequence(encoding)
        backend.decoder = decoders.Sequence(decoding)
        return True

    def _model(self, **options: bool) -> BPE:
        ids = {token: at for at, token in enumerate(self._tokens)}
        if self._settings.get("ggml.model") == "llama":
            merges = self._implied_merges(ids)
        else:
            lines = self._settings.items("ggml.merges", str)
            merges = [(line[: (at := line.find(" ", 1))], line[at + 1 :]) for line in lines]
        # At a merge whose result is missing, the library may panic.
        if bad := next((a + b for a, b in merges if not ids.keys() >= {a, b, a + b}), None):
            raise ValueError(
                f"tokenizer.ggml.merges makes {bad[:80]!r} of or into what is no token"
            )
        return BPE(ids, merges, **options)

    def _implied_merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """Any two pieces that make a third join, the one with the best score first."""
        scores = self._settings.items("ggml.scores", float, self._count)
        return [
            (token[:cut], token[cut:])
            for token in sorted(ids, key=lambda token: -scores[ids[token]])
            if ids[token] not in self._added and len(token) < 256
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]

    def _whole(self, at: int, pieces: bool) -> AddedToken:
        text, special = self._tokens[at], self._added[at] != TokenType.USER_DEFINED
        # No file says so, but Phi-3's take the spaces that follow them.
        takes = pieces and self._architecture == "phi3"
        takes = takes and text not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(text, special=special, normalized=False, rstrip=takes)

    def _templates(self) -> str | dict[str, str] | None:
        settings = self._settings
        usual = settings.typed("chat_template", str, "") or None
        if "chat_templates" not in settings:
            return usual
        names = settings.items("chat_templates", str)
        named = {name: settings.typed(f"chat_template.{name}", str) for name in names}
        return named | ({"default": usual} if usual else {})


def _unknown(name: str, value: str) -> ValueError:
    return ValueError(
        f"tokenizer.ggml.{name} {value[:80]!r} is not supported: pass the original model's hub id "
        "as tokenizer"
    )

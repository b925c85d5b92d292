"""What a schema's grammar lets a sample draw, with no model."""

import json
from functools import cache

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvfork import StructuredOutputsParams
from kvfork.structured.compiler import GrammarCompiler
from kvfork.structured.masks import flags_of, has
from kvfork.text.tokenizer import Tokenizer

# Tokens that span several of JSON's, as those of real tokenizers do.
SPANNING = ['","', '"]', '":[', '["', 'a"', "[1,1]", "[]", "],[", "1,", "11", "Ġ1", 'Ġ"', "ab"]
WORDS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *SPANNING]
LIKELY = dict.fromkeys([*SPANNING, *",ab012[{.-tfn@/:"], 150) | dict.fromkeys('"]}', 500)
WEIGHTS = np.array([LIKELY.get(word, 1) for word in WORDS])


@cache
def _tools():
    backend = Backend(models.BPE({word: token for token, word in enumerate(WORDS)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), len(WORDS))
    return tokenizer, GrammarCompiler(tokenizer)


def compiled(schema=None, **grammar):
    return _tools()[1].compile(StructuredOutputsParams(json=schema, **grammar))


def after(matcher, text):
    """None if a mask is in the way."""
    for token in _tools()[0].encode(text, start=False):
        if not has(matcher.mask, token):
            return None
        matcher = matcher.after(token)
    return matcher


def appendable(matcher, text):
    tokens = _tools()[0].encode(text, start=False)
    return matcher.follow(tokens)[0] == len(tokens)


def drawable(matcher, value):
    end = after(matcher, json.dumps(value, ensure_ascii=False))
    return bool(end and end.accepting)


def drawn(start, rng, count):
    """The texts of those random walks that end in time."""
    texts = []
    for _ in range(count):
        matcher, tokens = start, []
        while len(tokens) < 120:
            if matcher.complete or (matcher.accepting and rng.random() < 0.4):
                texts.append(_tools()[0].decode(tokens))
                break
            allowed = np.flatnonzero(flags_of(matcher.mask, len(WORDS)))
            tokens += rng.choices(allowed.tolist(), WEIGHTS[allowed].tolist())
            matcher = matcher.after(tokens[-1])
    return texts

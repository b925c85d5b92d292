"""The JSON Schema Test Suite, against compiler. Usage: benchmarks/run schema_suite FOLDER

Each schema is compiled, and offered the suite's instances. Then random texts are drawn from it, a
byte at a time, for `jsonschema` to judge. It needs no model.
"""

import json
import random
import re
import sys
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvfork import StructuredOutputsParams
from kvfork.structured.compiler import GrammarCompiler
from kvfork.structured.masks import flags_of
from kvfork.structured.matcher import Matcher
from kvfork.text.tokenizer import Tokenizer

WALKS, MOST_BYTES = 30, 200


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    fast = tokenizers.Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    fast.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    fast.decoder = decoders.ByteLevel()
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=fast), 256)


def admits(tokenizer: Tokenizer, start: Matcher, instance: object) -> bool:
    tokens = tokenizer.encode(json.dumps(instance, ensure_ascii=False), start=False)
    taken, matcher = start.follow(tokens)
    return taken == len(tokens) and matcher.accepting


def walk(
    tokenizer: Tokenizer, matcher: Matcher, rng: random.Random, weights: np.ndarray
) -> str | None:
    """None if it does not end in time."""
    tokens: list[int] = []
    while len(tokens) < MOST_BYTES:
        if matcher.complete or (matcher.accepting and rng.random() < 0.3):
            return tokenizer.decode(tokens)
        allowed = np.flatnonzero(flags_of(matcher.mask, 256))
        tokens += rng.choices(allowed.tolist(), weights[allowed].tolist())
        matcher = matcher.after(tokens[-1])
    return None


def main(folder: Path) -> None:
    tokenizer, counts, refusals, rng = byte_tokenizer(), Counter(), Counter(), random.Random(0)
    compiler, weights = GrammarCompiler(tokenizer), np.ones(256)
    weights[tokenizer.encode('"]}', start=False)] = 40  # So that most texts end.
    weights[tokenizer.encode(",fobar", start=False)] = 20  # So that keys collide.
    for path in sorted(folder.glob("*.json")):
        for case in json.loads(path.read_text()):
            counts["schemas"] += 1
            name = f"{path.name}: {case['description']}"
            try:
                start = compiler.compile(StructuredOutputsParams(json=case["schema"]))
            except ValueError as error:
                refusals[str(error)[:130]] += 1
                continue
            counts["enforced"] += 1
            for test in case["tests"]:
                admitted = admits(tokenizer, start, test["data"])
                kind = "valid" if test["valid"] else "invalid"
                counts[f"{kind} instances {'admitted' if admitted else 'ruled out'}"] += 1
                if admitted and not test["valid"]:
                    print(f"LOOSENED {name}: {test['data']!r}")
            judge = jsonschema.Draft202012Validator(case["schema"])
            for text in filter(None, (walk(tokenizer, start, rng, weights) for _ in range(WALKS))):
                try:
                    fits = judge.is_valid(json.loads(text))
                except re.error:  # Python lacks \p{Letter}.
                    break
                counts[f"random texts that {'fit' if fits else 'do not fit'}"] += 1
                if not fits:
                    print(f"LOOSENED {name}: {text!r}")
    for what, count in [*counts.items(), ("refused:", refusals.total()), *refusals.most_common()]:
        print(f"{count:>6}  {what}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

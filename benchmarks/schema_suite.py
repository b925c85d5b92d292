"""The JSON Schema Test Suite, against shapes. Usage: benchmarks/run schema_suite FOLDER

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
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvfork import StructuredOutputsParams
from kvfork.structured.matcher import Cursor
from kvfork.structured.masks import flags_of
from kvfork.structured.compiler import Shapes
from kvfork.text.tokenizer import Codec

WALKS, MOST_BYTES = 30, 200


def byte_codec() -> Codec:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return Codec(PreTrainedTokenizerFast(tokenizer_object=tokenizer), 256)


def admits(codec: Codec, start: Cursor, instance: object) -> bool:
    tokens = codec.encode(json.dumps(instance, ensure_ascii=False), start=False)
    taken, cursor = start.follow(tokens)
    return taken == len(tokens) and cursor.accepting


def walk(codec: Codec, cursor: Cursor, rng: random.Random, weights: np.ndarray) -> str | None:
    """None if it does not end in time."""
    tokens: list[int] = []
    while len(tokens) < MOST_BYTES:
        if cursor.complete or (cursor.accepting and rng.random() < 0.3):
            return codec.decode(tokens)
        allowed = np.flatnonzero(flags_of(cursor.mask, 256))
        tokens += rng.choices(allowed.tolist(), weights[allowed].tolist())
        cursor = cursor.after(tokens[-1])
    return None


def main(folder: Path) -> None:
    codec, counts, refusals, rng = byte_codec(), Counter(), Counter(), random.Random(0)
    shapes, weights = Shapes(codec), np.ones(256)
    weights[codec.encode('"]}', start=False)] = 40  # So that most texts end.
    weights[codec.encode(",fobar", start=False)] = 20  # So that keys collide.
    for path in sorted(folder.glob("*.json")):
        for case in json.loads(path.read_text()):
            counts["schemas"] += 1
            name = f"{path.name}: {case['description']}"
            try:
                start = shapes.compile(StructuredOutputsParams(json=case["schema"]))
            except ValueError as error:
                refusals[str(error)[:130]] += 1
                continue
            counts["enforced"] += 1
            for test in case["tests"]:
                admitted = admits(codec, start, test["data"])
                kind = "valid" if test["valid"] else "invalid"
                counts[f"{kind} instances {'admitted' if admitted else 'ruled out'}"] += 1
                if admitted and not test["valid"]:
                    print(f"LOOSENED {name}: {test['data']!r}")
            judge = jsonschema.Draft202012Validator(case["schema"])
            for text in filter(None, (walk(codec, start, rng, weights) for _ in range(WALKS))):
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

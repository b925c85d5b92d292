"""What a job's model is made of, whatever name it goes by."""

import json

from xxhash import xxh3_128_hexdigest

from kvfork.client.client import Client


def digests_of(client: Client) -> dict[str, str]:
    limits, tokenizer = client.limits, client.tokenizer.hf
    words: list[object] = [sorted(limits.eos_token_ids), sorted(limits.suppressed)]
    if tokenizer is not None:
        words += tokenizer.get_vocab(), tokenizer.chat_template
    return {
        "weights": client.digest()[:16],
        "tokenizer": _digest(words),
        # Another version of transformers may spell the same settings otherwise.
        f"settings@{client.settings.version}": _digest(client.settings.values),
    }


def _digest(value: object) -> str:
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())[:16]

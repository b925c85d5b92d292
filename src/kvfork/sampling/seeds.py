"""Counter-based randomness: a draw depends on nothing but its own address."""

import secrets
from array import array
from collections import Counter, deque
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

# A path names a place in a fork tree: the prompt, then every turn taken from it.
Path = bytes
_MESSAGE = np.dtype([("key", "V16"), ("position", ">u8")])
MAX_SEED_DIGITS = 4300  # Python writes no longer integer out.


def root_path(prompt: Iterable[int]) -> Path:
    return blake2b(array("i", prompt), digest_size=16).digest()


def follow(path: Path, turn: str, index: int) -> Path:
    return blake2b(f"{turn} {index}".encode(), digest_size=16, key=path).digest()


class Numbering:
    """Equal paths with one seed would draw the same tokens, so their samples are numbered on."""

    def __init__(self, first: int = 0) -> None:
        self._first = first
        self._taken = Counter[tuple[Path, int | None]]()

    def take(self, path: Path, seed: int | None, count: int = 1) -> range:
        first = self._first + self._taken[path, seed]
        self._taken[path, seed] += count
        return range(first, first + count)


def stream_key(path: Path, seed: int | None) -> bytes:
    return follow(path, "seed", secrets.randbits(128) if seed is None else seed)


def uniforms(keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For each key and position: the first 53 bits of their hash, as a fraction."""
    messages = np.empty(keys.size, _MESSAGE)
    messages["key"], messages["position"] = keys, positions
    hashes = list(map(blake2b.copy, [blake2b(digest_size=8)] * keys.size))
    deque(map(blake2b.update, hashes, np.ndarray(keys.size, "V24", messages).tolist()), 0)
    return np.asarray((np.frombuffer(b"".join(map(blake2b.digest, hashes)), ">u8") >> 11) / 2**53)

"""Counter-based randomness: a draw depends on nothing but its own address."""

import secrets
from array import array
from collections import Counter
from collections.abc import Iterable
from hashlib import blake2b

# A path names a place in a fork tree: the prompt, then every turn taken from it.
Path = bytes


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


def uniform(key: bytes, position: int) -> float:
    digest = blake2b(key + position.to_bytes(8), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53

"""Counter-based randomness: a draw depends on nothing but its own address."""

import secrets
from array import array
from collections.abc import Iterable
from hashlib import blake2b

# A path names a place in a fork tree: the prompt, then every turn taken from it.
Path = bytes


def root_path(prompt: Iterable[int]) -> Path:
    return blake2b(array("i", prompt), digest_size=16).digest()


def follow(path: Path, turn: str, index: int) -> Path:
    return blake2b(f"{turn} {index}".encode(), digest_size=16, key=path).digest()


def stream_key(path: Path, seed: int | None) -> bytes:
    return follow(path, "seed", secrets.randbits(128) if seed is None else seed)


def uniform(key: bytes, position: int) -> float:
    digest = blake2b(key + position.to_bytes(8), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53

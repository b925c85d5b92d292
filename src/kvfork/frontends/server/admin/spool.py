"""Cuts a stream of safetensors files (see `client/wire.py`) into files on disk."""

import json
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi.concurrency import run_in_threadpool

from kvfork.frontends.openai.errors import ApiError

MAX_FILES = 1 << 14  # Each is mapped, and Linux allows a process about 65,000 mappings.
MAX_TENSORS = 1 << 17
MAX_HEADER_SIZE = 16 << 20
_WRITE_SIZE = 4 << 20


class _Reader:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._held = chunks, bytearray()

    async def has(self, size: int) -> bool:
        while len(self._held) < size and (chunk := await anext(self._chunks, None)) is not None:
            self._held += chunk
        return len(self._held) >= size

    async def take(self, size: int) -> bytearray:
        if not await self.has(size):
            raise ValueError("the stream is cut off within it")
        taken, self._held = self._held[:size], self._held[size:]
        return taken


async def spool(chunks: AsyncIterator[bytes], folder: Path, limit: int) -> list[Path]:
    """It reads only as much of a header as says where the file ends. safetensors checks all."""
    reader, room = _Reader(chunks), limit
    paths: list[Path] = []
    names: set[str] = set()
    while await reader.has(1):
        paths.append(folder / f"{len(paths) + 1}.safetensors")
        _check_count("files", len(paths), MAX_FILES)
        try:
            header = await _header(reader)
            ends = await run_in_threadpool(_ends, header)
            if repeated := names.intersection(ends):
                raise ValueError(f"an earlier file has {min(repeated)!r} too")
            names.update(ends)
            _check_count("tensors", len(names), MAX_TENSORS)
            size = max(ends.values(), default=0)
            if (room := room - len(header) - size) < 0:
                raise too_large(limit)
            await _write(paths[-1], header, reader, size)
        except ValueError as error:
            raise ApiError(400, f"file {len(paths)} of the stream: {error}") from None
    return paths


def too_large(limit: int) -> ApiError:
    message = f"the update is larger than this server's --max-update-size of {limit} bytes"
    return ApiError(413, message, code="request_too_large")


async def _header(reader: _Reader) -> bytearray:
    start = await reader.take(8)
    if (size := int.from_bytes(start, "little")) > MAX_HEADER_SIZE:
        raise ValueError(f"it is not safetensors, or its header is over {MAX_HEADER_SIZE} bytes")
    return start + await reader.take(size)


def _ends(header: bytearray) -> dict[str, int]:
    """Where each tensor ends, after the header."""
    try:
        entries = json.loads(header[8:])
        ends = {k: v["data_offsets"][1] for k, v in entries.items() if k != "__metadata__"}
        if all(type(end) is int and end >= 0 for end in ends.values()):
            return ends
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        pass
    raise ValueError("its header is not that of a safetensors file")


async def _write(path: Path, header: bytearray, reader: _Reader, size: int) -> None:
    def append(data: bytearray) -> None:
        with path.open("ab") as file:
            file.write(data)

    await run_in_threadpool(append, header + await reader.take(size % _WRITE_SIZE))
    for _ in range(size // _WRITE_SIZE):
        await run_in_threadpool(append, await reader.take(_WRITE_SIZE))


def _check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        message = f"the stream has more {what} than the limit of {limit}"
        raise ApiError(413, message, code="request_too_large")

"""New weights and adapters, from a folder or from a stream."""

import asyncio
import math
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import mkdtemp
from uuid import uuid4

from fastapi import Request
from torch import Tensor

from kvfork.async_llm import AsyncLLM
from kvfork.client.wire import FACTORS, adapter_in
from kvfork.engine.updates import Running
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server.admin.bodies import FromDiskBody, LoadLoraBody
from kvfork.frontends.server.admin.controls import on_thread
from kvfork.frontends.server.admin.folders import folder_under
from kvfork.frontends.server.admin.spool import spool, too_large
from kvfork.loading.sources.updates import Folder
from kvfork.loading.weights.mapped import MappedTensors
from kvfork.loading.weights.safetensors import SAFETENSORS
from kvfork.loading.weights.update import WeightParts

MAX_UPLOADS = 4  # At once, since each may fill its share of the disk.


class Updates:
    def __init__(self, llm: AsyncLLM, model: str, settings: ServerSettings) -> None:
        self._llm, self._model, self._weights_dir = llm, model, settings.weights_dir
        # Twice the model in float32 leaves room for an adapter, tied copies and unused towers.
        parameters = sum(map(math.prod, llm.client.checker.shapes.values()))
        self.max_size = settings.max_update_size or 8 * parameters + (64 << 20)
        self._uploads = 0
        self._weights_turn, self._lora_turn = asyncio.Lock(), asyncio.Lock()
        self._stamp = uuid4().hex

    def info(self) -> dict[str, str]:
        """A version may be given twice, or start again with the server. The id never does."""
        version = self._llm.weights_version
        return {"weight_version": str(version), "weights_id": f"{self._stamp}-{version}"}

    def forget(self) -> None:
        """The weights are no longer those that any client sent."""
        self._stamp = uuid4().hex

    async def from_disk(self, body: FromDiskBody) -> dict[str, str]:
        if body.abort_all_requests and body.running not in (None, "abort"):
            raise ApiError(400, f"abort_all_requests contradicts running={body.running}", "running")
        running = body.running or ("abort" if body.abort_all_requests else "wait")
        try:
            version = None if body.weight_version is None else int(body.weight_version)
        except ValueError:
            message = f"weight_version must be an integer, not {body.weight_version!r}"
            raise ApiError(400, message, "weight_version") from None
        async with self._weights_turn:
            return await self._load(
                await self._folder(body.model_path, "model_path"), version, running
            )

    async def from_stream(
        self,
        request: Request,
        version: int | None,
        running: Running,
        *,
        whole: bool,
        lora: bool,
        after: str | None,
    ) -> dict[str, str]:
        async with self._spooled(request) as tensors, self._weights_turn:
            if after not in (None, self.info()["weights_id"]):
                message = "the server's weights are no longer those that this update builds on"
                raise ApiError(409, message, "after", "weights_changed")
            if not (tensors or lora):
                raise ApiError(400, "the stream has no tensor")
            adapter = await on_thread(lambda: adapter_in(tensors))
            replaces = adapter if adapter or lora or whole else None
            parts = WeightParts(_WithoutFactors(tensors), adapter=replaces, whole=whole)
            return await self._load(parts, version, running)

    async def lora_from_disk(self, body: LoadLoraBody) -> None:
        self._check_name(name := body.lora_name)
        async with self._lora_turn:
            if name in self._llm.client.loras and not body.load_inplace:
                message = f"the LoRA {name!r} has already been loaded: load_inplace replaces it"
                raise ApiError(400, message, "lora_name")
            folder = await self._folder(body.lora_path, "lora_path")
            await on_thread(lambda: self._llm.load_lora(name, folder))

    async def lora_from_stream(self, request: Request, name: str) -> None:
        self._check_name(name)
        async with self._spooled(request) as tensors, self._lora_turn:
            if other := next(iter(_WithoutFactors(tensors)), None):
                raise ApiError(400, f"{other!r} is no part of a LoRA: {', '.join(FACTORS)} are")
            await on_thread(lambda: self._llm.load_lora(name, adapter_in(tensors)))

    async def _load(
        self, weights: Folder | WeightParts, version: int | None, running: Running
    ) -> dict[str, str]:
        try:
            await on_thread(lambda: self._llm.load_weights(weights, version, running=running))
        except ApiError:
            raise
        except BaseException:  # It may have failed halfway.
            self.forget()
            raise
        self.forget()
        return self.info()

    async def _folder(self, path: str, param: str) -> Folder:
        return await on_thread(lambda: folder_under(self._weights_dir, path, param))

    def _check_name(self, name: str) -> None:
        if name == self._model:
            raise ApiError(400, f"{name!r} is the name of the base model", "lora_name")

    @asynccontextmanager
    async def _spooled(self, request: Request) -> AsyncIterator[MappedTensors]:
        """Nothing is loaded before all has arrived, and no file outlasts the request."""
        if int(request.headers.get("content-length", 0)) > self.max_size:
            raise too_large(self.max_size)
        if self._uploads >= MAX_UPLOADS:
            message = f"{MAX_UPLOADS} streams are arriving already"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._uploads += 1
        folder = None
        try:
            try:
                folder = Path(mkdtemp(prefix="kvfork-update-"))
                paths = await spool(request.stream(), folder, self.max_size)
            except OSError as error:
                message = f"the server cannot keep the stream in its TMPDIR: {error.strerror}"
                raise ApiError(507, message) from None
            yield await on_thread(lambda: MappedTensors(SAFETENSORS, paths))
        finally:
            self._uploads -= 1
            if folder:  # It goes on if the task is cancelled.
                await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))


class _WithoutFactors(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._names = dict.fromkeys(name for name in tensors if not name.endswith(FACTORS))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

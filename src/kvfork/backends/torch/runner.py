"""A runner that waits for its device once a step."""

from dataclasses import dataclass
from typing import Protocol

import torch

from kvfork.backends.base import Backend
from kvfork.backends.batch import Batch
from kvfork.backends.runner import Runner
from kvfork.backends.torch import sampler
from kvfork.core.step import Copy
from kvfork.sampling.draw import Draw, Pick


class DeviceBackend(Backend, Protocol):
    """A backend that queues its work."""

    blocks: int  # The pool's, then any spare ones.

    def launch(self, logits: torch.Tensor, draws: list[Draw]) -> list[torch.Tensor]:
        """Queue the draws, for `sampler.collect`."""


@dataclass
class DeviceRunner(Runner):
    backend: DeviceBackend

    def run(self, copies: list[Copy], batch: Batch, draws: list[Draw]) -> list[Pick]:
        with self._on_this_thread():
            return sampler.collect(self.launch(copies, batch, draws), draws)

    def launch(self, copies: list[Copy], batch: Batch, draws: list[Draw]) -> list[torch.Tensor]:
        """Queue the whole step."""
        self._forward(copies, batch)
        return self._launch_draws(draws)

    def _launch_draws(self, draws: list[Draw]) -> list[torch.Tensor]:
        results = []
        for logits, some in self._logits_for(draws):
            results += self.backend.launch(logits, some)
        return results

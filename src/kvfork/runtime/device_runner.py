"""A runner that waits for its device once a step."""

from bisect import bisect_left
from dataclasses import dataclass

import torch

from kvfork.core.step import Copy
from kvfork.runtime.backends import sampler
from kvfork.runtime.backends.base import DeviceBackend
from kvfork.runtime.batch import Batch, Draw, Pick
from kvfork.runtime.devices import selected
from kvfork.runtime.runner import LOGIT_ROWS, Runner

GPU_LOGIT_ROWS = 256  # More than on a CPU, since each round reads the whole head.


@dataclass
class DeviceRunner(Runner):
    backend: DeviceBackend

    @torch.inference_mode()
    def run(self, copies: list[Copy], batch: Batch, draws: list[Draw]) -> list[Pick]:
        with selected(self.backend.device):
            return sampler.collect(self.launch(copies, batch, draws), draws)

    def launch(self, copies: list[Copy], batch: Batch, draws: list[Draw]) -> list[torch.Tensor]:
        """Queue the whole step."""
        if copies:
            self.backend.copy_blocks(copies)
        self.model.forward(batch)
        return self._launch_draws(draws)

    def _launch_draws(self, draws: list[Draw]) -> list[torch.Tensor]:
        most = LOGIT_ROWS if self.backend.device.type == "cpu" else GPU_LOGIT_ROWS
        results, done = [], 0
        while done < len(draws):
            first = draws[done].row
            end = bisect_left(draws, first + most, key=lambda draw: draw.row)
            some, done = draws[done:end], end
            if first:
                some = [draw._replace(row=draw.row - first) for draw in some]
            results += self.backend.launch(self.model.logits(first, some[-1].row + 1), some)
        return results

"""A user's own functions on the logits of one sample."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kvfork.params import LogitsProcessor
from kvfork.sampling.masks import Mask, flags_of


class Processing:
    """One draw's use of them. It runs within a step, which others share, so it never raises."""

    def __init__(
        self,
        processors: Sequence[LogitsProcessor],
        tokens: list[int],
        mask: Mask | None,
        banned: Iterable[int],
    ) -> None:
        self.error: Exception | None = None
        self._processors = processors
        self._tokens = tokens
        self._mask = mask
        self._banned = list(banned)

    def __call__(self, row: Tensor) -> Tensor:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._process(row)
        except Exception as error:
            self.error = error
        except BaseException as error:  # Such as SystemExit, which is not the engine's to obey.
            self.error = RuntimeError(f"a logits processor raised {error!r}")
        return torch.zeros_like(row, dtype=torch.float32)

    def _process(self, row: Tensor) -> Tensor:
        logits = row.to(torch.float32, copy=True)
        for processor in self._processors:
            logits = processor(list(self._tokens), logits)
            if not isinstance(logits, Tensor):
                kind = type(logits).__name__
                raise TypeError(f"a logits processor must return a tensor, not {kind}")
            if logits.shape != row.shape:
                raise ValueError(
                    f"a logits processor must return {len(row)} logits in one dimension, "
                    f"not {tuple(logits.shape)}"
                )
            logits = logits.to(row.device, torch.float32)
        if not logits.max() < torch.inf:
            raise ValueError("a logits processor returned NaN or infinity")
        left = (logits > -torch.inf).cpu().numpy()
        left[self._banned] = False
        if not (left if self._mask is None else left & flags_of(self._mask, len(row))).any():
            raise ValueError("the logits processors left no token that may be drawn")
        return logits.detach().clone(memory_format=torch.contiguous_format)  # It may reuse its own.

"""A sample's confidence, as DeepConf has it (Fu et al., arXiv 2508.15260)."""

import math
from collections import deque


class Confidence:
    """The mean of its tokens' confidences over a window that slides."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._inside = deque[float]()
        self._sum = 0.0
        self._lowest = math.inf

    @property
    def lowest(self) -> float:
        """Of any full window. Until there is one, the mean of all."""
        if len(self._inside) < self._window:
            return self._sum / max(len(self._inside), 1)
        return self._lowest

    def add(self, confidence: float) -> float:
        """Returns the mean of the window that ends here, or infinity until that is full."""
        self._inside.append(confidence)
        self._sum += confidence
        if len(self._inside) < self._window:
            return math.inf
        if len(self._inside) > self._window:
            self._sum -= self._inside.popleft()
        mean = self._sum / self._window
        self._lowest = min(self._lowest, mean)
        return mean

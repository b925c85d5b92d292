"""The call that replaces weights."""

from kvfork.client.calls import ResultCall
from kvfork.engine.engine import Engine
from kvfork.loading.weights.fingerprint import Fingerprint
from kvfork.loading.weights.update import WeightUpdate


class UpdateCall(ResultCall[None]):
    """No other call sees two versions of the weights."""

    alone = True

    def __init__(self, update: WeightUpdate, fingerprint: Fingerprint) -> None:
        super().__init__((), lambda: None)
        self._fingerprint = fingerprint
        self.conclude = self._load
        self._update: WeightUpdate | None = update

    def undo(self) -> None:
        self._update = None  # Its turn may come before the engine hears of the cancellation.

    def _load(self, engine: Engine) -> None:
        update, self._update = self._update, None  # Its tensors are freed once they are copied.
        if update:
            engine.load_weights(set(update.places()), self._fingerprint.taking(update.pieces()))

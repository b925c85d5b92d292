"""What is known of the weights that an engine holds. Only the engine's thread may use it."""

from kvfork.engine import updates
from kvfork.engine.engine import Engine
from kvfork.engine.updates import Running
from kvfork.loading.weights.fingerprint import Fingerprint
from kvfork.loading.weights.lora import NO_ADAPTER, CheckedAdapter
from kvfork.loading.weights.sent import Sent
from kvfork.loading.weights.update import WeightChecker, WeightUpdate


class Resident:
    def __init__(
        self, checker: WeightChecker, fingerprint: Fingerprint, adapter: CheckedAdapter, sent: Sent
    ) -> None:
        self.fingerprint = fingerprint
        self._checker = checker
        self._adapter = adapter.copied(NO_ADAPTER)  # The model's own.
        self._sent = sent
        fingerprint.adapter = adapter.digest

    def load(
        self, engine: Engine, update: WeightUpdate, version: int | None, running: Running
    ) -> int:
        sent = self._sent if not update.sources else Sent()
        if update.live is not None:
            names, sent = self._sent.changed(update.live)
            update = update.only(names)
        adapter = update.adapter
        if adapter is None:  # A tensor that comes by name is all that its layer is to have.
            adapter = self._adapter.without({place.name for place in update.sources})
        self._sent = Sent()  # In case it is cut short.
        pieces, placed = self.fingerprint.taking(update.pieces()), self._checker.lora.place(adapter)
        version = updates.load_weights(
            engine, set(update.places()), pieces, placed, version, running
        )
        self._sent, self.fingerprint.adapter = sent, adapter.digest
        self._adapter = adapter if update.adapter is None else adapter.copied(self._adapter)
        return version

    def release(self, engine: Engine) -> None:
        self._sent = Sent()
        updates.release_weights(engine, set(self._checker.places()))

"""What is known of the weights that an engine holds. Only the engine's thread may use it."""

from kvfork.backends.classifier import Classifier
from kvfork.engine import updates
from kvfork.engine.engine import Engine
from kvfork.engine.updates import Running
from kvfork.loading.weights.fingerprint import Fingerprint
from kvfork.loading.weights.lora import NO_ADAPTER, CheckedAdapter
from kvfork.loading.weights.sent import Sent
from kvfork.loading.weights.update import WeightChecker, WeightUpdate


class Resident:
    def __init__(
        self,
        checker: WeightChecker,
        fingerprint: Fingerprint,
        adapter: CheckedAdapter,
        sent: Sent,
        altered: bool,
        classifier: Classifier | None,
    ) -> None:
        self.classifier = classifier
        self.fingerprint = fingerprint
        self._checker = checker
        self._adapter = adapter.copied(NO_ADAPTER)  # The model's own.
        self._sent = sent
        self.altered = altered  # An adapter has been merged into them.
        fingerprint.adapter = adapter.digest

    def load(
        self, engine: Engine, update: WeightUpdate, version: int | None, running: Running
    ) -> int:
        sent, altered = self._sent if not update.sources else Sent(), self.altered
        if not update.sources and update.alters_base is None:
            self._check_base()
        elif altered and set(update.places()).issuperset(self._checker.places()):
            altered = False
        altered = altered if update.alters_base is None else update.alters_base
        if update.alters_base and engine.adapters.named:
            raise ValueError(
                "this PEFT adapter must be merged into the weights, which the loaded LoRAs "
                "run on: unload those first"
            )
        if update.live is not None:
            names, sent = self._sent.changed(update.live)
            update = update.only(names)
        adapter = update.adapter
        if adapter is None:  # A tensor that comes by name is all that its layer is to have.
            adapter = self._adapter.without({place.name for place in update.sources})
        self._sent, self.altered = Sent(), altered or self.altered  # In case it is cut short.
        pieces, placed = self.fingerprint.taking(update.pieces()), self._checker.lora.place(adapter)
        pieces = self.classifier.taking(pieces) if self.classifier else pieces
        version = updates.load_weights(
            engine, set(update.places()), pieces, placed, version, running
        )
        self._sent, self.altered, self.fingerprint.adapter = sent, altered, adapter.digest
        self._adapter = adapter if update.adapter is None else adapter.copied(self._adapter)
        return version

    def load_lora(self, engine: Engine, name: str, adapter: CheckedAdapter) -> None:
        self._check_base()
        updates.load_lora(engine, name, self._checker.lora.place(adapter), adapter.digest)

    def release(self, engine: Engine) -> None:
        self._sent, self.altered = Sent(), False
        updates.release_weights(engine, set(self._checker.places()))

    def _check_base(self) -> None:
        if self.altered:
            raise ValueError(
                "an adapter is merged into this LLM's weights, and the LoRA would be added to it: "
                "load the base model's weights first"
            )

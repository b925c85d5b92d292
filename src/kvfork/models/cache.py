"""What each layer of a model keeps from one step to the next."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvfork.models.spec import AttentionSpec, ModelSpec
from kvfork.scheduler.kinds import CacheBytes, Kind

STATE_VALUE_BYTES = 4  # A state sums thousands of updates, so it is float32 in any model.


@dataclass(frozen=True)
class Precision:
    """Of keys and values."""

    value_bytes: int
    scale_bytes: int = 0  # For each token and head.


INT8 = Precision(1, 4)  # A key and a value have a bfloat16 scale each.


@dataclass(frozen=True)
class KeysValues:
    kv_heads: int
    head_size: int
    window: int | None = None  # Set only if its blocks are given back.

    @property
    def kind(self) -> Kind:
        return Kind.WINDOW if self.window else Kind.FULL

    def bytes(self, block_size: int, precision: Precision) -> int:
        head = 2 * self.head_size * precision.value_bytes + precision.scale_bytes
        return self.kv_heads * block_size * head


@dataclass(frozen=True)
class State:
    values: int

    @property
    def kind(self) -> Kind:
        return Kind.STATE

    def bytes(self, block_size: int, precision: Precision) -> int:
        return self.values * STATE_VALUE_BYTES


LayerCache = KeysValues | State | None  # None for a layer that reads another's.


def caches_of(spec: ModelSpec) -> tuple[LayerCache, ...]:
    mixers = [layer.mixer for layer in spec.layers]
    recurrent = not all(isinstance(mixer, AttentionSpec) for mixer in mixers)
    caches: list[LayerCache] = []
    for mixer in mixers:
        if not isinstance(mixer, AttentionSpec):
            caches.append(State(mixer.state_values))
        elif mixer.reads is None:
            slides = not recurrent and mixer.window and mixer.window < spec.context
            window = mixer.window if slides else None
            caches.append(KeysValues(mixer.kv_heads, mixer.head_size, window))
        else:
            caches.append(None)
    return tuple(caches)


def cache_bytes(layers: Iterable[LayerCache], block_size: int, precision: Precision) -> CacheBytes:
    sizes, window = dict.fromkeys(Kind, 0), 0
    for layer in filter(None, layers):
        sizes[layer.kind] += layer.bytes(block_size, precision)
        if isinstance(layer, KeysValues):
            window = max(window, layer.window or 0)
    return CacheBytes(sizes[Kind.FULL], sizes[Kind.WINDOW], sizes[Kind.STATE], window)

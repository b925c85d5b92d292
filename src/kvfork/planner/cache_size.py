"""What a model's cache takes on one device."""

from dataclasses import dataclass, replace

from kvfork.models.cache import INT8, KeysValues, LayerCache, Precision, cache_bytes, caches_of
from kvfork.models.spec import ModelSpec
from kvfork.scheduler.kinds import CacheBytes, Kind

FP8 = Precision(1)
PRECISIONS = {
    "float32": Precision(4),
    **dict.fromkeys(("bfloat16", "float16"), Precision(2)),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "float8_e4m3fn", "float8_e5m2"), FP8),
    "int8": INT8,
}


@dataclass(frozen=True)
class CacheSize:
    bytes_per_token: int  # Of all layers that attend.
    context: int | None = None
    notes: tuple[str, ...] = ()
    window_bytes_per_token: int = 0  # The part of that which a window gives back.
    window: int = 0
    state_bytes: int = 0
    weight_bytes: int | None = None  # Beside the cache, and on all devices together.

    def of_blocks(self, block_size: int) -> CacheBytes:
        window_block = self.window_bytes_per_token * block_size
        block = self.bytes_per_token * block_size - window_block
        return CacheBytes(block, window_block, self.state_bytes, self.window)


def size_of_spec(spec: ModelSpec, precision: Precision, devices: int) -> CacheSize:
    """By the same rules as the engine's pool."""
    layers = caches_of(spec)
    token = cache_bytes((_split(layer, devices) for layer in layers), 1, precision)
    kinds, notes = [layer and layer.kind for layer in layers], []
    if token.window:
        notes.append(
            f"{kinds.count(Kind.WINDOW)} of {len(kinds)} layers have a window of {token.window} "
            "tokens, and give back the blocks before it. Only the counts of blocks include those."
        )
    if token.state:
        notes.append(
            f"{kinds.count(Kind.STATE)} of {len(kinds)} layers are recurrent. Each running sample "
            f"has a float32 state of {token.state:,} bytes, however short it is."
        )
    heads = {layer.kv_heads for layer in layers if isinstance(layer, KeysValues)}
    for count in sorted(count for count in heads if count % devices):
        notes.append(replication_note(f"The cache of {count} key-value head(s)", devices))
    return CacheSize(
        token.whole_block, spec.context, tuple(notes), token.window_block, token.window, token.state
    )


def replication_note(what: str, devices: int) -> str:
    return f"{what} cannot be split evenly over {devices} devices, and is replicated."


def _split(layer: LayerCache, devices: int) -> LayerCache:
    if isinstance(layer, KeysValues):
        return replace(layer, kv_heads=-(-layer.kv_heads // devices))
    return layer and replace(layer, values=-(-layer.values // devices))

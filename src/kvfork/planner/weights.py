"""What a model's weights take in kvfork's native kernels."""

from kvfork.models.formats import weight_bytes
from kvfork.models.quantization import quantised
from kvfork.models.schemes import Quantisation
from kvfork.models.spec import ModelSpec
from kvfork.planner.cache_size import PRECISIONS
from kvfork.planner.generic import Config


def weights_of_spec(spec: ModelSpec, dtype: str, quantization: str | None) -> int:
    if quantization:
        spec = quantised(spec, quantization)
    return weight_bytes(spec, PRECISIONS[dtype].value_bytes)


def weights_of_config(
    config: Config, spec: ModelSpec | None, quantization: str | None
) -> int | None:
    """None if kvfork would not run it from a spec."""
    text = config.get("text_config")
    given = config.get("quantization_config") or (
        isinstance(text, dict) and text.get("quantization_config")
    )
    try:
        spec = Quantisation.of(given).expected(spec) if spec and given else spec
    except ValueError:
        spec = None
    if not spec:
        if quantization:
            raise ValueError("quantization is for a native family in 16 or 32 bits: leave it out")
        return None
    wide = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    return weights_of_spec(spec, "float32" if wide else "bfloat16", quantization)

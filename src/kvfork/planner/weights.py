"""What a model's weights take in kvfork's native kernels."""

from dataclasses import replace

from kvfork.models.formats import weight_bytes
from kvfork.models.quantization import quantised
from kvfork.models.spec import ModelSpec, map_weights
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
    given = config.get("quantization_config")
    method = given.get("quant_method") if isinstance(given, dict) else given
    if spec and (config.get("model_type"), method) == ("gpt_oss", "mxfp4"):
        spec = map_weights(
            spec, lambda one: replace(one, format="MXFP4") if one.transposed else one
        )
    elif given or not spec:
        if quantization:
            raise ValueError("quantization is for a native family in 16 or 32 bits: leave it out")
        return None
    wide = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    return weights_of_spec(spec, "float32" if wide else "bfloat16", quantization)

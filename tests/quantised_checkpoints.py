"""Quantises a saved model as each library does. A packer gives a module's tensors and its floats.

compressed-tensors packs its own. scripts/check_packers.py holds the others to their libraries.
"""

import json
import re
import shutil
import zlib
from functools import partial
from pathlib import Path

import torch
from checkpoints import configure
from safetensors.torch import load_file, save_file

FLOATS = r"embed|lm_head|\.gate\.|router|_gate\.|in_proj_[ab]|conv\.weight|conv1d"


def levels(weight, bits, span, spans=None, dtype=torch.float16):
    """Codes [output, input], and scales and zeros [output, span], by rounding to the nearest."""
    spans = torch.arange(weight.shape[1]) // span if spans is None else spans
    index, top = spans.long().expand_as(weight), 2**bits - 1
    start = weight.new_zeros(len(weight), int(spans.max()) + 1)
    low, high = (start.scatter_reduce(1, index, weight, how) for how in ("amin", "amax"))
    scales = ((high - low) / top).to(dtype)
    zeros = (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, spans] + zeros[:, spans]).round().clamp(0, top)
    return codes.int(), scales, zeros.int(), (codes - zeros[:, spans]) * scales[:, spans]


def words(numbers, bits, order=None):
    """Along the last axis."""
    runs = numbers.unflatten(-1, (-1, 32 // bits))
    runs = runs[..., order] if order else runs
    return (runs.long() << torch.arange(0, 32, bits)).sum(-1).int()


def awq(name, weight, span):
    codes, scales, zeros, floats = levels(weight, 4, span)
    pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, floats


def gptq(name, weight, span, bits=4, act_order=False, version=1):
    spans = torch.arange(inputs := weight.shape[1]) // (span if span > 0 else inputs)
    if act_order:  # Matrices with one input have one order, but here the values and gates do not.
        seed = zlib.crc32(re.sub(r"[qk]_proj", "", name).encode())
        spans = spans[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    codes, scales, zeros, floats = levels(weight, bits, span, spans)
    zeros = words(zeros.T, bits) - (version == 1) * words(torch.ones_like(zeros.T), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T}
    return tensors | {"g_idx": spans.int()}, floats


def fp8(name, weight, block, key="weight_scale_inv"):
    height, span = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    largest = torch.max_pool2d(weight.abs()[None], (height, span), ceil_mode=True)[0]
    spread = (scales := largest / 448).repeat_interleave(height, 0).repeat_interleave(span, 1)
    spread = spread[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, key: scales if any(block) else scales.reshape(())}
    return tensors | ({} if any(block) else {"input_scale": torch.ones(())}), codes.float() * spread


def compressed(name, weight, scheme):
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layer, own = torch.nn.Linear(*weight.shape[::-1], bias=False), scheme.weights
    layer.weight.data = weight.clone()
    initialize_module_for_quantization(layer, scheme)
    rows, columns = torch.atleast_2d(layer.weight_scale).shape
    blocks = weight.view(rows, -1, columns, weight.shape[1] // columns)
    low, high = (
        one.view_as(layer.weight_scale) for one in (blocks.amin((1, 3)), blocks.amax((1, 3)))
    )
    whole = None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(low, high, own, whole)
    layer.weight_scale.data, layer.weight_zero_point.data = scales.float(), zeros
    codes = quantize(weight, scales, zeros, own, global_scale=whole)
    floats = dequantize(codes, scales, zeros, own, torch.float32, global_scale=whole)
    compress_module(layer)
    return layer.state_dict(), floats


def _compressed(preset, **changes):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    return json.loads(config.model_dump_json()), partial(compressed, scheme=scheme)


def _gptq(span, bits=4, act_order=False, version=1):
    config = {"quant_method": "gptq", "bits": bits, "group_size": span, "desc_act": act_order}
    config |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return config, partial(gptq, span=span, bits=bits, act_order=act_order, version=version)


def _awq(span):
    config = {"quant_method": "awq", "bits": 4, "group_size": span, "version": "gemm"}
    return config, partial(awq, span=span)


def _fp8(block, key="weight_scale_inv", **config):
    return {"quant_method": "fp8", **config}, partial(fp8, block=block, key=key)


# Each makes a `quantization_config` and a packer.
KINDS = {
    "awq": partial(_awq, 128),
    "awq-64": partial(_awq, 64),
    "gptq": partial(_gptq, 128),
    "gptq-act-order": partial(_gptq, 32, act_order=True),
    "gptq-act-order-128": partial(_gptq, 128, act_order=True),
    "gptq-v2-rows": partial(_gptq, -1, version=2),
    "gptq-8": partial(_gptq, 128, bits=8, act_order=True),
    "fp8-blocks": partial(_fp8, (128, 128), weight_block_size=[128, 128]),
    "fp8-odd-blocks": partial(_fp8, (24, 200), weight_block_size=[24, 200]),
    "fp8-rows": partial(_fp8, (1, 0), "weight_scale", quant_method="fbgemm_fp8"),
    "fp8-tensors": partial(_fp8, (0, 0), "weight_scale", activation_scheme="static"),
    **{
        name: partial(_compressed, name)
        for name in (
            "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4",
            "MXFP4A16",
        )
    },
}  # fmt: skip


def save_quantised(source, folder, kind, floats=None):
    """`floats` is a folder for the same model, dequantised."""
    (config, packer), packed, unpacked = KINDS[kind](), {}, {}
    for file in Path(source).glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            own = {name: tensor}
            if tensor.ndim == 2 and not re.search(FLOATS, name):
                parts, tensor = packer(module := name.removesuffix(".weight"), tensor.float())
                own = {f"{module}.{key}": one for key, one in parts.items()}
            packed |= {key: one.contiguous() for key, one in own.items()}
            unpacked |= {name: tensor.float()} if floats else {}
    for target, tensors in (folder, packed), (floats, unpacked):
        if target:
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
            save_file(tensors, Path(target, "model.safetensors"), {"format": "pt"})
    configure(folder, quantization_config=config)
    return folder

"""Holds the tests' packers of AWQ, GPTQ and FP8 to the libraries that make those files.

AutoAWQ and AutoGPTQ no longer install beside a current transformers, so give the folders that
hold the `awq`, `auto_gptq` and `gptqmodel` packages. Only the modules that pack are imported.
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
from quantised_checkpoints import awq, fp8, gptq, levels

OUTPUTS, INPUTS = 128, 384


def module_alone(folder: Path, name: str) -> ModuleType:
    """Without the `__init__.py` of the packages above it."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(parts[depth - 1]))
        package.__path__ = [str(folder.joinpath(*parts[:depth]))]
    return import_module(name)


def linear_of(floats: torch.Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = floats
    return linear


def same(what: str, ours: dict, theirs: dict) -> bool:
    wrong = [
        key for key, one in ours.items() if not torch.equal(one.double(), theirs[key].double())
    ]
    print(f"{what}: {'differs in ' + ', '.join(wrong) if wrong else 'the same tensors'}")
    return not wrong


def check_awq(folder: Path, weight: torch.Tensor) -> bool:
    packer = module_alone(folder, "awq.modules.linear.gemm").WQLinear_GEMM
    (ours, floats), (_, scales, zeros, _) = awq("", weight, 128), levels(weight, 4, 128)
    layer = packer.from_linear(linear_of(floats), 4, 128, False, scales.T, zeros.T)
    return same("AutoAWQ", ours, layer.state_dict())


def check_auto_gptq(folder: Path, weight: torch.Tensor, bits: int, act_order: bool) -> bool:
    ours, floats = gptq("", weight, 128, bits, act_order)
    _, scales, zeros, _ = levels(weight, bits, 128, ours["g_idx"].long())
    packer = module_alone(folder, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    layer = packer(bits, 128, INPUTS, OUTPUTS, False)
    layer.pack(linear_of(floats), scales.float(), zeros, ours["g_idx"])
    return same(f"AutoGPTQ, {bits} bits, {act_order=}", ours, layer.state_dict())


def check_gptqmodel(folder: Path, weight: torch.Tensor, bits: int, version: int) -> bool:
    """With zeros of 0, at which the first format borrows."""
    sys.path.insert(0, str(folder))
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    weight = torch.cat([weight[:3].abs(), weight[3:]])
    ours, floats = gptq("", weight, 128, bits, True, version)
    _, scales, zeros, _ = levels(weight, bits, 128, ours["g_idx"].long())
    layer = TorchLinear(bits, 128, False, True, INPUTS, OUTPUTS)
    layer.pack_original(linear_of(floats), scales.float(), zeros, ours["g_idx"])
    if version == 1:
        config = argparse.Namespace(bits=bits, pack_dtype=torch.int32, dynamic=None)
        convert_gptq_v2_to_v1_format_module(layer, config)
    return same(f"GPTQModel, {bits} bits, format {version}", ours, layer.state_dict())


def check_transformers(weight: torch.Tensor) -> bool:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    packer = Fp8Quantize(argparse.Namespace(quantization_config=FineGrainedFP8Config()))
    theirs = {key[2:]: one for key, one in packer.convert({"a.weight": [weight]}).items()}
    ours, _ = fp8("", weight, (128, 128))
    # It multiplies by a reciprocal, and so its scales may differ in their last bit.
    torch.testing.assert_close(
        ours.pop("weight_scale_inv"), theirs["weight_scale_inv"], rtol=1e-6, atol=0
    )
    return same("transformers' FP8", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "awq", "auto_gptq", "gptqmodel":
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    weight = torch.randn(OUTPUTS, INPUTS)
    results = [check_awq(args.awq, weight), check_transformers(weight)]
    for bits in 4, 8:
        results += [check_auto_gptq(args.auto_gptq, weight, bits, one) for one in (False, True)]
        results += [check_gptqmodel(args.gptqmodel, weight, bits, one) for one in (1, 2)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

"""How many kernels a layer launches in a decoding step: Triton's, and PyTorch's own."""

from dataclasses import replace

import pytest
import torch
from decoder_cases import Line, Tree, spec_of_case
from families import DISTINCT
from torch.utils._python_dispatch import TorchDispatchMode

from kvfork.backends.choice import choose_platform
from kvfork.backends.triton import attention_kernels, graphs
from kvfork.models.quantization import quantised
from kvfork.models.spec import AttentionSpec

# LFM3 gates its heads. Olmo 3 norms across them, and rounds the inputs that no norm has rounded.
MORE = {"lfm3": 1, "olmo3": 3}


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        if not (function.is_view or "empty" in function.__name__):
            self.names.append(function.__name__)
        return function(*arguments, **options or {})


@pytest.fixture
def launches_of(device, monkeypatch):
    """Of a layer in a graph, which has every launch that any step could need."""
    traces = []

    def capture(_, action):
        with Launches() as trace:
            traces.append(trace.names)
            action()
        return lambda: None

    monkeypatch.setattr("kvfork.backends.triton.platform.tune", lambda *_: {})
    monkeypatch.setattr(graphs.Graphs, "capture", capture)
    monkeypatch.setattr(
        type(attention_kernels.attend), "__getitem__",
        lambda kernel, _: lambda *_, **__: traces[-1].append(kernel.fn.__name__),
    )  # fmt: skip

    def count(name, layer, quantization=None):
        spec = spec_of_case(name)
        for copies in 1, 2:  # The others give it a cache to read, and the model an attention.
            layers = *spec.layers, *[layer] * copies, spec.layers[0]
            platform = choose_platform(str(device), "triton-graphs")
            own = replace(spec, layers=layers)
            own = quantised(own, quantization) if quantization else own
            tree = Tree(platform, name, own, torch.bfloat16)
            chunks = [(Line([5] * 6, [0, 1 + row]), 5, 1) for row in range(40)]
            with torch.inference_mode():
                tree.runner.model.forward(tree.batch(chunks, [(1, 0, 0)] * 40))
        return len(traces[-1]) - len(traces[-2])

    return count


@pytest.mark.parametrize(("quantization", "launches"), [("int4", 10), ("fp8", 13)])
def test_packed_matrices_are_one_launch_and_fp8_one_more(launches_of, quantization, launches):
    """The last product's 72 inputs are no multiple of 16, so they are not rounded to FP8."""
    assert launches_of("qwen2", spec_of_case("qwen2").layers[0], quantization) == launches


def test_a_llama_layer_takes_ten(launches_of):
    assert launches_of("llama2", spec_of_case("llama2").layers[0]) == 10


@pytest.mark.parametrize("name", [name for name in DISTINCT if name != "gemma4"])
def test_other_layers_take_ten_or_with_experts_sixteen(launches_of, name):
    kinds = {
        (isinstance(one.mixer, AttentionSpec), bool(one.experts)): one
        for one in spec_of_case(name).layers
    }
    for layer in kinds.values():
        most = (16 if layer.experts else 10) + MORE.get(name, 0)
        assert 8 <= launches_of(name, layer) <= most

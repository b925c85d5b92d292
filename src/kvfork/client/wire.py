"""Weights on their way to a server: safetensors files, end to end.

    | header's size, 8 bytes | header, as JSON | tensors | header's size | header | tensors | ...

A header says where its file ends, so one plain file is a stream too. A LoRA of the weight `W` goes
as the tensors `W.lora_A`, `W.lora_B` and `W.lora_scale`.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from safetensors.torch import save
from torch import Tensor

from kvfork.models.lora import Adapter, Factors

WEIGHTS_ROUTE, LORA_ROUTE = "/update_weights_from_stream", "/load_lora_adapter_from_stream"
FACTORS = (".lora_A", ".lora_B", ".lora_scale")
_WRITE_SIZE = 1 << 20
_ADAPTER_FILE_SIZE = 4 << 20

File = dict[str, Tensor]


def encode(files: Iterable[File]) -> Iterator[bytes]:
    """Each is let go before the next is asked for."""
    for file in files:
        data = save({name: tensor.detach().cpu().contiguous() for name, tensor in file.items()})
        del file
        for start in range(0, len(data), _WRITE_SIZE):
            yield data[start : start + _WRITE_SIZE]
        del data


def files_of(adapter: Adapter) -> Iterator[File]:
    """Its hundreds of small tensors go in few files, since each costs the server a millisecond."""
    file, size = File(), 0
    for name, (a, b, scale) in adapter.items():
        # Copies, since safetensors refuses tensors that share their memory.
        values = a.detach().clone(), b.detach().clone(), torch.tensor(scale, dtype=torch.float64)
        file.update(zip((name + end for end in FACTORS), values, strict=True))
        if (size := size + a.nbytes + b.nbytes) >= _ADAPTER_FILE_SIZE:
            yield file
            file, size = File(), 0
    if file:
        yield file


def adapter_in(tensors: Mapping[str, Tensor]) -> Adapter:
    adapter = {}
    for weight in {name.rpartition(".")[0]: None for name in tensors if name.endswith(FACTORS)}:
        for end in FACTORS:
            if weight + end not in tensors:
                raise ValueError(f"the stream has no tensor {weight + end}")
        a, b, scale = (tensors[weight + end] for end in FACTORS)
        if scale.numel() != 1 or not (scale.is_floating_point() and scale.double().isfinite()):
            raise ValueError(f"{weight}{FACTORS[2]} must be one finite floating-point number")
        adapter[weight] = Factors(a.clone(), b.clone(), scale.item())  # They outlive their files.
    return adapter

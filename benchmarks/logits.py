"""Saves one engine's logits after every token of some passages, in an environment of its own.

Usage: logits.py ENGINE MODEL THREADS PASSAGES.npy TARGET.npy [ORIGINAL MODEL]
"""

import sys
from collections.abc import Iterable
from functools import partial

import numpy as np


def float32(model: str, _: str, threads: int, passages, original: str = "") -> Iterable:
    """transformers, on the weights of a checkpoint, or of a GGUF file made from `original`."""
    import torch
    from torch.nn.utils.parametrize import register_parametrization
    from transformers import AutoModelForCausalLM

    class Widened(torch.nn.Module):
        """Each weight is in float32 only while it is used, or the model would take 7 GB."""

        def __init__(self, name: str) -> None:
            super().__init__()
            self.name = name

        def forward(self, weight):
            return torch.from_numpy(read(self.name)) if original else weight.float()

    torch.set_num_threads(threads)
    network = AutoModelForCausalLM.from_pretrained(original or model, dtype="auto")
    read = _dequantiser(model, network.config) if original else None
    for name, module in list(network.named_modules()):
        if hasattr(module, "weight"):
            register_parametrization(module, "weight", Widened(name), unsafe=True)
    with torch.no_grad():
        return network(torch.from_numpy(passages), use_cache=False).logits.numpy()


def bfloat16(model: str, _: str, threads: int, passages) -> Iterable:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).requires_grad_(
        False
    )
    return (network(torch.from_numpy(ids)[None]).logits[0].float().numpy() for ids in passages)


def _dequantiser(path: str, config):
    """For a Llama. It owes nothing to kvfork's reader."""
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)

    def read(module: str):
        tensor = tensors.get(f"{names.get_name(module)}.weight", tensors["token_embd.weight"])
        values = np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
        if module.endswith(("q_proj", "k_proj")):  # The file has each rotated pair side by side.
            pairs = values.reshape(-1, config.head_dim // 2, 2, values.shape[1])
            return pairs.swapaxes(1, 2).reshape(values.shape)
        return values

    return read


def kvfork(model: str, precision: str, threads: int, passages, **options) -> Iterable:
    from drivers import kvfork_options

    from kvfork import LLM

    llm = LLM(model, threads=threads, prefix_cache=False, **kvfork_options(precision), **options)
    decoder, rows = llm.client.ask(lambda engine: engine.runner.model), []

    def kept(first, count, logits=decoder.logits):
        rows.append(logits(first, count).clone())
        return rows[-1].clone()

    decoder.logits = kept
    for passage in passages.tolist():
        rows.clear()
        llm.logprobs(llm.branch(passage[:1]), [[*passage[1:], 0]])
        yield np.concatenate([some.float().numpy() for some in rows])


def llama_cpp(model: str, _: str, threads: int, passages) -> Iterable:
    from llama_cpp import Llama

    llama = Llama(
        model, n_ctx=passages.shape[1], n_threads_batch=threads, logits_all=True, verbose=False
    )
    for passage in passages.tolist():
        llama.reset()
        llama.eval(passage)
        yield llama.scores[: len(passage)].copy()


def openvino(folder: str, _: str, threads: int, passages) -> Iterable:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": "f16"}
    model = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU", settings)
    for ids in passages[:, None]:
        inputs = {
            "input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.int32([0]),
            "position_ids": np.arange(ids.size)[None],
        }  # fmt: skip
        yield model.create_infer_request().infer(inputs)[0][0]


ENGINES = {
    "float32": float32,
    "kvfork": kvfork,
    "kvfork-float32": partial(kvfork, dtype="float32"),
    "kvfork-torch": partial(kvfork, backend="torch"),
    "bfloat16": bfloat16,
    "kvfork-kv8": partial(kvfork, kv_dtype="int8"),
    "llama.cpp": llama_cpp,
    "openvino": openvino,
}


def main(engine: str, model: str, threads: str, passages: str, target: str, *more: str) -> None:
    name, _, precision = engine.partition(":")
    found = ENGINES[name](model, precision, int(threads), np.load(passages), *more)
    np.save(target, np.stack(list(found)))


if __name__ == "__main__":
    main(*sys.argv[1:])

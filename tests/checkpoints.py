"""Changing a saved model, and comparing an engine with a live one."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny import prompt_of


def configure(folder, file="config.json", **settings):
    """A setting of `...` is removed."""
    path = Path(folder, file)
    values = json.loads(path.read_text()) | settings
    path.write_text(json.dumps({name: one for name, one in values.items() if one is not ...}))


def rewrite(folder, change, file="model.safetensors"):
    tensors = change(load_file(Path(folder, file)))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(folder, file))


@torch.no_grad()
def assert_runs_as(llm, model, length=30):
    tokens = prompt_of(length)
    with llm.branch(tokens[:1]) as root:
        [found] = llm.logprobs(root, [tokens[1:]])
    logprobs = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1)
    expected = logprobs[range(length - 1), tokens[1:]]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)

"""Two ranks of FSDP2, each with an LLM. Its arguments are a model, and a file to meet in."""

import sys
from copy import deepcopy

import peft  # noqa: F401 (once, before the ranks fork)
import torch
from checkpoints import assert_runs_as
from loras import with_lora
from tiny import reference
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from kvfork import LLM

OPTIONS = {"backend": "native", "num_blocks": 64, "threads": 1}


def sharded(model, mesh):
    model = deepcopy(model)
    layers = model.get_decoder().layers
    layers[0] = checkpoint_wrapper(layers[0])
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def run(rank, folder, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, plain, adapted = init_device_mesh("cpu", (2,)), reference(folder), with_lora(folder)
    llm = LLM(shards := sharded(adapted, mesh), **OPTIONS)
    assert_runs_as(llm, adapted)
    for model in (shards, adapted):
        weight = model.get_input_embeddings().weight.data
        if model is adapted or rank:  # Only one rank's shard changes.
            (weight[160:] if model is adapted else weight.to_local()).mul_(2)
    llm.load_weights(shards)
    assert_runs_as(llm, adapted)
    llm.load_lora("a", shards)
    for form in (lambda model: model, lambda model: model.state_dict()):
        llm.load_weights(shards)
        llm.load_weights(form(sharded(plain, mesh)))
        assert_runs_as(llm, plain)
    print("right", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, tuple(sys.argv[1:]), 2, start_method="fork")

"""Two ranks of FSDP2 send one model. Run as a script, this file is such a rank."""

import os
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow


def test_every_rank_calls_and_the_first_sends(serve, trained, tmp_path, assert_serves):
    served, model = serve(admin=True), trained(r=2)
    torch.save(model, tmp_path / "model")
    command = [sys.executable, __file__, served.remote.url, str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_serves(served, model)
    assert_serves(served, model, "named")


def train(url, folder, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from kvfork import ServerClient

    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    model = torch.load(f"{folder}/model", weights_only=False)
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.get_base_model().model.layers, model):
        fully_shard(part, mesh=mesh)
    with ServerClient(url) as server:
        assert [server.load_weights(model), server.load_weights(model)] == [1, 2]
        server.load_lora("named", model)
        with pytest.raises(ValueError, match="unknown tensor name"):  # On every rank.
            server.load_weights(model.state_dict())
    torch.distributed.barrier()
    os._exit(0)  # On a busy machine, a rank may abort as it shuts down.


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))

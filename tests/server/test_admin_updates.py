"""New weights and adapters: from a folder, from a stream, and from streams that are wrong."""

import http.client
import json
import os
import re
import tempfile
import weakref
from contextlib import closing

import pytest
import torch
from safetensors.torch import save
from steps import wait_until
from tiny import reference, save_tiny
from transformers import AutoModelForCausalLM

from kvfork import ServerClient
from kvfork.client import wire
from kvfork.frontends.server.admin import spool

NORM, QUERY = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def served(serve, tmp_path):
    return serve(admin_key="secret", weights_dir=str(tmp_path))


@pytest.fixture
def spooled(tmp_path, monkeypatch):
    """Lists what the server has on disk."""
    (folder := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    # `rglob` raises if the server removes a folder under it, and `walk` does not.
    return lambda: [name for _, folders, files in os.walk(folder) for name in folders + files]


@pytest.fixture
def sent(monkeypatch):
    """The names of the tensors of the last stream."""
    names, encode = [], wire.encode

    def noting(files):
        files = list(files)
        names[:] = [name for file in files for name in file]
        return encode(files)

    monkeypatch.setattr(wire, "encode", noting)
    return names


def test_weights_from_a_folder(served, trained, tmp_path, assert_serves):
    (model := trained()).save_pretrained(tmp_path / "step", max_shard_size="100KB")
    answer = served.post("/update_weights_from_disk", model_path="step", weight_version="12")
    assert (answer["success"], served.remote.weights_version) == (True, 12)
    assert_serves(served, model)

    trained(2).save_pretrained(tmp_path / "torn", max_shard_size="100KB")
    last = max((tmp_path / "torn").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cannot read"):
        served.post("/update_weights_from_disk", model_path="torn")
    with pytest.raises(ValueError, match="weight_version must be an integer"):
        served.post("/update_weights_from_disk", model_path="step", weight_version="best")
    assert_serves(served, model)


def test_a_model_named_tensors_and_a_plain_file(serve, trained, spooled, assert_serves):
    served, models = serve(admin=True, max_body_size=1000), [trained(seed) for seed in (1, 2, 3)]
    assert served.remote.load_weights(models[0]) == 1
    assert_serves(served, models[0])
    assert served.remote.load_weights(models[1].named_parameters(), version=5) == 5
    assert_serves(served, models[1])
    assert served.fetch(f"{wire.WEIGHTS_ROUTE}?whole=true", save(models[2].state_dict()))[0] == 200
    assert_serves(served, models[2])
    assert not spooled()


def test_the_client_holds_one_tensor_at_a_time(served, trained):
    made, alive = [], []

    def noted(name, tensor):
        alive.append(sum(one() is not None for one in made))
        made.append(weakref.ref(copy := tensor.clone()))
        return name, copy

    served.remote.load_weights(noted(*pair) for pair in trained().state_dict().items())
    assert len(alive) > 10
    assert max(alive) == 0


def test_a_peft_models_base_is_sent_only_if_the_server_lacks_it(
    served, trained, sent, assert_serves
):
    model = trained(r=2)
    served.remote.load_weights(model)
    assert NORM in sent
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.mul_(1.5)
    served.remote.load_weights(model)
    assert all(name.endswith(wire.FACTORS) for name in sent)
    assert_serves(served, model)

    with ServerClient(served.remote.url, "secret") as other:
        other.load_weights(plain := trained(), version=served.remote.weights_version)
    assert_serves(served, plain)
    served.remote.load_weights(model)
    assert_serves(served, model)


def test_a_head_that_has_left_its_embedding_is_refused(serve, tmp_path):
    from peft import LoraConfig, get_peft_model

    tied = save_tiny(tmp_path, tie_word_embeddings=True)
    remote = serve({"model": tied}, admin=True).remote
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(tied), config)
    remote.load_weights(model)
    model.get_output_embeddings().weight.data.mul_(2)
    with pytest.raises(ValueError, match="are one tensor in this LLM"):
        remote.load_weights(model)


def header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def test_a_bad_stream_changes_nothing(serve, tiny_model, spooled, monkeypatch, assert_serves):
    served = serve(admin=True, max_update_size=50_000)
    monkeypatch.setattr(spool, "MAX_FILES", 3)
    shape = reference(tiny_model).state_dict()[NORM].shape
    good, one = save({NORM: torch.zeros(shape)}), torch.ones(1)
    factors = {QUERY + end: one.clone() for end in wire.FACTORS}
    for query, rest, status, cause in (
        ("", save({QUERY: one})[:-1], 400, "file 2 of the stream: .* cut off"),
        ("", b"abc", 400, "cut off"),
        ("", b"This is no file of tensors.", 400, "not safetensors"),
        ("", header([]), 400, "header is not that of"),
        ("", header({"a": {"data_offsets": [0, -4]}}), 400, "header is not that of"),
        ("", header({"a": {"data_offsets": [0, 1]}}) + b"a", 400, "cannot read"),
        ("", header({"a": {"data_offsets": [0, 1 << 60]}}), 413, "--max-update-size"),
        ("", bytes(50_000), 413, "--max-update-size"),
        ("", header({}) * 3, 413, "more files than the limit of 3"),
        ("", good, 400, "an earlier file has"),
        ("", save({"other": one}), 400, "unknown tensor name"),
        ("", save({QUERY: one}), 400, "has shape"),
        ("", save({f"{QUERY}.lora_A": one}), 400, "no tensor .*lora_B"),
        ("", save(factors), 400, "q_proj"),
        ("?whole=true", b"", 400, "no tensor"),
        ("?after=other", b"", 409, "no longer those"),
        ("?running=soon", b"", 400, "running"),
    ):
        answer = served.refusal(wire.WEIGHTS_ROUTE + query, good + rest)
        assert answer[0] == status, (answer, cause)
        assert re.search(cause, answer[1]), answer
    with pytest.raises(ValueError, match="--max-update-size"):
        served.remote.load_weights({"large": torch.zeros(4 << 20)})
    assert (served.remote.weights_version, spooled()) == (0, [])
    assert_serves(served, reference(tiny_model))


def test_a_stream_that_ends_early_between_two_files_changes_nothing(
    serve, tiny_model, spooled, assert_serves
):
    served = serve(admin=True)
    norm = torch.zeros_like(reference(tiny_model).state_dict()[NORM])

    def failing():
        yield NORM, norm
        wait_until(lambda: len(spooled()) == 2)
        raise MemoryError

    with pytest.raises(MemoryError):
        served.remote.load_weights(failing())
    wait_until(lambda: not spooled())
    with closing(http.client.HTTPConnection("127.0.0.1", served.port)) as connection:
        connection.request("POST", wire.WEIGHTS_ROUTE, save({NORM: norm}), {"Content-Length": 9999})
        wait_until(spooled)
    wait_until(lambda: not spooled())
    assert served.remote.weights_version == 0
    assert_serves(served, reference(tiny_model))


def test_an_adapter_is_a_model(served, trained, tiny_model, assert_serves):
    first, second = trained(1, r=2), trained(2, r=3, lora_alpha=5)
    for model in (first, second):
        served.remote.load_lora("mine", model)
        assert_serves(served, model, "mine")
    assert_serves(served, reference(tiny_model))
    assert served.get("/v1/models/mine")["parent"] == "tiny"
    for name, model, cause in (
        ("tiny", first, "name of the base model"),
        ("mine", trained(), "LoRA"),
        ("mine", trained(r=2, modules_to_save=["lm_head"]), "modules_to_save"),
    ):
        with pytest.raises(ValueError, match=cause):
            served.remote.load_lora(name, model)
    served.remote.unload_lora("mine")
    assert served.fetch("/v1/completions", {"model": "mine", "prompt": "a"})[0] == 404
    with pytest.raises(ValueError, match="mine"):
        served.remote.unload_lora("mine")


def test_trls_asynchronous_client_replaces_a_policy(serve, trained, tmp_path, assert_serves):
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_generation import select_adapter_sync

    served, model = serve(admin=True, weights_dir=str(tmp_path)), trained(r=4)
    client = AsyncVLLMClient(served.remote.url, 60)
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 512)
    assert select_adapter_sync(client.get_server_info(), model, max_staleness=4)
    model.save_pretrained(tmp_path / "v1")
    client.pause()
    client.load_lora_adapter("v1", str(tmp_path / "v1"))
    client.resume()
    assert [card["id"] for card in served.get("/v1/models")["data"]] == ["tiny", "v1"]
    assert_serves(served, model, "v1")
    with pytest.raises(Exception, match=r"400.*already been loaded"):
        client.load_lora_adapter("v1", str(tmp_path / "v1"))
    client.unload_lora_adapter("v1")
    assert not served.llm.client.loras
    with pytest.raises(Exception, match=r"400.*NCCL"):
        client.init_weight_transfer_engine({})


def test_the_client_names_what_is_wrong_with_its_arguments(served):
    with pytest.raises(ValueError, match="http://"):
        ServerClient("localhost:8000")
    with pytest.raises(TypeError, match="a model, a dict or"):
        served.remote.load_weights("folder")
    with pytest.raises(TypeError, match="must be a tensor"):
        served.remote.load_weights({NORM: 1})
    with pytest.raises(ValueError, match="empty"):
        served.remote.load_weights(iter(()))
    with ServerClient(served.remote.url) as keyless, pytest.raises(ValueError, match="admin key"):
        keyless.load_weights({NORM: torch.zeros(1 << 22)})
    served.stop()
    with pytest.raises(ConnectionError, match="no answer from the server"):
        served.remote.resume()

"""The hub's own client, with a mock in place of the network."""

import json
import re
import shutil
from hashlib import sha1
from pathlib import Path

import pytest
from checkpoints import assert_runs_as, rewrite
from gguf_files import converted, live
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils import _http
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook
from tiny import reference, save_tiny
from wrappers import build_wrapper

from kvfork import LLM, plan
from kvfork.compat import vllm
from kvfork.frontends.cli import main

httpx = getattr(_http, "httpx2", None) or _http.httpx  # The one that this version uses.
NAME = "owner/tiny"
_ROUTE = re.compile(r"(?:/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub:
    def __init__(self):
        self.commits, self.refs, self.downloads = {}, {}, []
        self.refusal = None  # A status, an error code, and the routes that give them.

    def publish(self, folder, name=NAME, ref="main"):
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        commit = f"{len(self.commits):040x}"
        self.commits[commit] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        self.refs[name, ref] = self.refs[name, commit] = commit
        return commit

    def answer(self, request):
        name, route, ref, file = _ROUTE.fullmatch(request.url.path).groups()
        if self.refusal and route in self.refusal[2]:
            return httpx.Response(self.refusal[0], headers={"X-Error-Code": self.refusal[1]})
        if not (commit := self.refs.get((name, ref or "main"))):
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if route == "tree":
            entry = {"type": "file", "oid": "0"}
            listed = [entry | {"path": path, "size": len(data)} for path, data in files.items()]
            return httpx.Response(200, json=listed)
        if route != "resolve":
            return httpx.Response(200, json={"id": name, "sha": commit})
        if file not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        self.downloads += [file] * (request.method == "GET")
        headers = {"X-Repo-Commit": commit, "ETag": sha1(files[file]).hexdigest()}
        return httpx.Response(200, headers=headers, content=files[file])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    transport = httpx.MockTransport(lambda request: hub.answer(request))  # Tests replace it.
    hooks = {"request": [hf_request_event_hook]}  # Which see to offline mode.
    set_client_factory(lambda: httpx.Client(transport=transport, event_hooks=hooks))
    yield hub
    set_client_factory(default_client_factory)


def test_only_what_is_needed_is_downloaded(hub, make_llm, folder):
    needed = {path.name for path in folder.iterdir()}
    for name in (
        "onnx/config.json", "tokenizer/tokenizer.json", "runs/log.txt", "trainer_state.json",
        "checkpoint-9/model.safetensors", "pytorch_model.bin", "consolidated.safetensors",
    ):  # fmt: skip
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    hub.publish(folder)
    assert make_llm(NAME).tokenizer.chat_template
    assert sorted(hub.downloads) == sorted(needed)


def test_shards_of_a_vision_tower_are_not_downloaded(hub, make_llm, tmp_path):
    model = build_wrapper("qwen3_vl")
    model.save_pretrained(tmp_path / "model", max_shard_size="40KB")
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())["weight_map"]
    text = {file for name, file in index.items() if "visual" not in name}
    hub.publish(tmp_path / "model")
    assert_runs_as(make_llm(NAME), model)
    assert {f for f in hub.downloads if f.endswith("safetensors")} == text < set(index.values())


def test_no_weights_are_downloaded_for_what_is_refused(hub, folder):
    hub.publish(folder)
    with pytest.raises(ValueError, match="max_model_len"):
        LLM(NAME, max_model_len=513)
    assert "model.safetensors" not in hub.downloads


def test_revisions_and_a_tokenizer_of_its_own(hub, make_llm, folder, tiny_model, tmp_path):
    commit = hub.publish(folder, ref="v1")
    rewrite(folder, lambda tensors: {name: 2 * one for name, one in tensors.items()})
    (folder / "chat_template.jinja").write_text("{{ 'new' }}")
    hub.publish(folder)
    hub.publish(folder, "owner/other")
    assert_runs_as(make_llm(NAME), reference(str(folder)))
    for revision, tokenizer in [("v1", None), (commit, NAME), ("v1", "owner/other")]:
        llm = make_llm(NAME, revision=revision, tokenizer=tokenizer)
        assert_runs_as(llm, reference(tiny_model))
        assert ("new" in llm.tokenizer.chat_template) == (tokenizer == "owner/other")
    with pytest.raises(ValueError, match="has no revision 'v2'"):
        LLM(NAME, revision="v2")


def test_a_branch_that_moves_during_a_load(hub, make_llm, folder, tiny_model):
    rewrite(folder, lambda tensors: {name: 2 * one for name, one in tensors.items()})
    hub.publish(tiny_model)
    answer = hub.answer

    def moving(request):
        if "config.json" in hub.downloads and len(hub.commits) == 1:
            hub.publish(folder)
        return answer(request)

    hub.answer = moving
    assert_runs_as(make_llm(NAME), reference(tiny_model))
    assert len(hub.commits) == 2


@pytest.mark.parametrize("begun", [False, True])
def test_a_mirror_that_names_a_commit_it_cannot_list(hub, make_llm, tiny_model, begun):
    hub.publish(tiny_model)
    answer, absent = hub.answer, "f" * 40

    def stale(request):
        if absent in request.url.path:
            return httpx.Response(404)
        if _ROUTE.fullmatch(request.url.path)[2] in (None, "revision"):
            return httpx.Response(200, json={"id": NAME, "sha": absent})
        return answer(request)

    hub.answer = stale
    if begun:  # The client then answers with this folder, as it does offline.
        partial = Path(constants.HF_HUB_CACHE, "models--owner--tiny/snapshots", absent)
        partial.mkdir(parents=True)
        shutil.copy(Path(tiny_model, "config.json"), partial)
    assert_runs_as(make_llm(NAME), reference(tiny_model))


def test_offline_from_the_cache(hub, make_llm, tiny_model, monkeypatch):
    hub.publish(tiny_model)
    make_llm(NAME)

    def unreachable(request):
        raise httpx.ConnectError("no network")

    set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(unreachable)))
    assert_runs_as(make_llm(NAME), reference(tiny_model))


def test_offline_a_cache_needs_only_what_transformers_needs(hub, make_llm, folder, monkeypatch):
    (folder / "merges.txt").write_text("")
    hub.publish(folder)
    make_llm(NAME)
    [snapshot] = Path(constants.HF_HUB_CACHE).glob("*/snapshots/*")
    (snapshot / "merges.txt").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert make_llm(NAME).tokenizer.chat_template
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"out of reach.* has no model\.safetensors"):
        LLM(NAME)


def test_a_token_and_a_folder_for_downloads(hub, tiny_model, tmp_path):
    hub.publish(tiny_model)
    hub.publish(tiny_model, "owner/other")
    answer, sent = hub.answer, set()
    hub.answer = lambda request: sent.add(request.headers.get("authorization")) or answer(request)
    options = {"hf_token": "hf_x", "download_dir": tmp_path / "own", "num_blocks": 8}
    llm = vllm.LLM(NAME, "owner/other", **options)
    assert llm.generate("a")[0].outputs[0].token_ids
    assert sent == {"Bearer hf_x"}
    assert len(list(tmp_path.glob("own/models--*"))) == 2
    assert not list(tmp_path.glob("cache/models--*"))


@pytest.mark.slow
def test_an_adapter_on_the_hub_names_a_revision_of_its_base(hub, make_llm, folder, tmp_path):
    from peft import LoraConfig, get_peft_model

    hub.publish(folder, ref="v1")
    hub.publish(save_tiny(tmp_path / "later", hidden_size=24))
    model = get_peft_model(
        reference(str(folder)), LoraConfig(init_lora_weights=False), revision="v1"
    )
    model.peft_config["default"].base_model_name_or_path = NAME
    model.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    shutil.copy(folder / "config.json", tmp_path / "lora")
    hub.publish(tmp_path / "lora", "owner/lora", "trained")
    assert_runs_as(make_llm("owner/lora", revision="trained"), model)


EVERY_ROUTE = (None, "revision", "tree", "resolve")


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "GatedRepo", ["resolve"]), "is gated: ask for access"),
        ((403, "GatedRepo", ["resolve"]), "is gated: ask for access"),
        ((401, "RepoNotFound", EVERY_ROUTE), "private or absent"),
        ((403, "", EVERY_ROUTE), r"denied access \(403\)"),
        ((403, "", ["resolve"]), r"denied access \(403\)"),
    ],
)
def test_a_gated_or_private_repository(hub, tiny_model, capsys, refusal, message):
    hub.publish(tiny_model)
    hub.refusal = refusal
    with pytest.raises(ValueError, match=f"tokenizer '{NAME}' .*{message}.*hf auth login"):
        LLM(tiny_model, NAME)
    assert main(["sample", "hi", "--model", NAME]) == 1
    assert re.search(f"error: model '{NAME}' .*{message}.*HF_TOKEN", capsys.readouterr().err)


def test_a_gguf_type_fetches_that_file_alone(hub, make_llm, folder, monkeypatch):
    (folder / "Q8_0").mkdir()
    converted().write(folder / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=12)
    converted().write(folder / "tiny.F16.gguf")
    for name in ("mmproj-F16", "tiny-BF16", "tiny-Q4_0", "other-Q4_0"):
        (folder / f"{name}.gguf").write_text(name)
    hub.publish(folder)
    assert_runs_as(make_llm(f"{NAME}:f16"), live("llama3"))
    assert hub.downloads == ["tiny.F16.gguf"]
    assert plan(model=f"{NAME}:Q8_0", prompt_length=1, output_length=1)["weight_bytes"]
    assert_runs_as(make_llm(f"{NAME}:Q8_0"), live("llama3"))
    assert sorted(hub.downloads[1:]) == [f"Q8_0/tiny-Q8_0-0000{at}-of-00002.gguf" for at in (1, 2)]
    with pytest.raises(ValueError, match=r"no GGUF file of Q6_K; it has .*tiny-BF16\.gguf"):
        LLM(f"{NAME}:Q6_K")
    with pytest.raises(ValueError, match=r"several files of Q4_0: .*other-Q4_0\.gguf, tiny-Q4_0"):
        LLM(f"{NAME}:Q4_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.refusal = 418, "", (None, "revision", "tree", "resolve")
    assert_runs_as(make_llm(f"{NAME}:tiny.F16.gguf"), live("llama3"))

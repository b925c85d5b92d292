"""Who may change the model, and which paths they may name."""

import json
import os
import shutil
from contextlib import suppress
from types import SimpleNamespace

import pytest

from kvfork.frontends.cli import main
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server import listener
from kvfork.frontends.server.access import check_access

DISK = "/update_weights_from_disk"


def routes(served, **headers):
    paths = json.loads(served.fetch("/openapi.json", **headers)[1])["paths"]
    return {(path, method) for path, methods in paths.items() for method in methods}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_admin_routes_do_not_exist_unasked_and_all_need_their_key(served, serve):
    guarded = serve(admin_key="secret", api_key="user")
    admin = routes(guarded, **bearer("secret")) - routes(served)
    assert {("/pause", "post"), (DISK, "post"), ("/v1/load_lora_adapter", "post")} < admin
    for path, method in admin | {("/update_weights", "post"), ("/pause%0A", "post")}:
        body = {} if method == "post" else None
        assert served.fetch(path, body)[0] == 404
        assert guarded.fetch(path, body)[0] == 401
        assert guarded.fetch(path, body, **bearer("user"))[0] in (401, 404 if "%" in path else 401)
    assert guarded.get("/is_paused") == {"is_paused": False}
    with pytest.raises(ValueError, match=r"no /pause: .* need --admin"):
        served.remote.pause()


def test_with_no_key_a_web_page_or_a_proxy_is_refused(serve):
    served = serve(admin=True)
    for headers in (
        {"Origin": "https://page.example"},
        {"Origin": f"http://127.0.0.1:{served.port}"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": f"page.example:{served.port}"},
        {"Host": "127.0.0.1.page.example"},
        {"Host": "[:"},
        {"X-Forwarded-For": "203.0.113.7"},
    ):
        assert served.fetch("/pause", {}, **headers)[0] == 403, headers
        assert served.fetch("/v1/models", **headers)[0] == 200
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert served.fetch("/is_paused", Host=host) == (200, '{"is_paused":false}')


def test_with_no_key_only_loopback_is_answered():
    scope = {"headers": [(b"host", b"localhost")], "server": ("203.0.113.7", 80)}
    with pytest.raises(ApiError, match="did not come over loopback"):
        check_access(scope | {"client": ("127.0.0.1", 1)}, ServerSettings(admin=True), admin=True)


def test_a_path_stays_under_the_weights_dir(serve, tiny_model, tmp_path):
    root, outside = tmp_path / "weights", tmp_path / "weights-too"
    shutil.copytree(tiny_model, outside)
    shard = str(outside / "model.safetensors")
    for name in ("good", "link", "index", "named", "pipe"):
        shutil.copytree(tiny_model, root / name)
    for name in ("link", "index", "pipe"):
        (root / name / "model.safetensors").unlink()
    (root / "folder").symlink_to(outside)
    (root / "latest").symlink_to(root / "good")
    (root / "link" / "model.safetensors").symlink_to(shard)
    index = {"weight_map": {"lm_head.weight": "../../weights-too/model.safetensors"}}
    (root / "index" / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((outside / "config.json").read_text()) | {"transformers_weights": shard}
    (root / "named" / "config.json").write_text(json.dumps(config))
    os.mkfifo(root / "pipe" / "model.safetensors")
    served = serve(admin=True, weights_dir=str(root))

    for path in (str(outside), "../weights-too", "../absent", "folder", "link", "index", "named"):
        for route, body in (
            (DISK, {"model_path": path}),
            ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": path}),
        ):
            status, message = served.refusal(route, body)
            assert (status, message.endswith("leads out of --weights-dir")) == (403, True), path
    for path, cause in (("owner/model", "no folder"), ("pipe", "not a plain"), ("a\0", "null")):
        status, message = served.refusal(DISK, {"model_path": path})
        assert (status, cause in message) == (400, True), message
    assert served.post(DISK, model_path="latest")["weight_version"] == "1"
    assert served.post(DISK, model_path=str(root / "good"))["weight_version"] == "2"


def test_with_no_weights_dir_no_path_is_read(serve, tiny_model):
    status, message = serve(admin=True).refusal(DISK, {"model_path": tiny_model})
    assert (status, "without --weights-dir" in message) == (403, True)


@pytest.fixture
def started(tiny_model, monkeypatch):
    """Runs the command up to where it would serve, and gives its app and its settings."""
    made = []

    def create_server(app, settings):
        made[:] = app, settings
        return SimpleNamespace(run=lambda _: None)

    monkeypatch.setattr(listener, "create_server", create_server)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.delenv("KVFORK_ADMIN_KEY", raising=False)

    def start(*flags):
        assert main(["serve", tiny_model, "--port=0", "--num-blocks=8", "--threads=1", *flags]) == 0
        return made

    return start


def test_the_command_turns_admin_on_only_where_it_is_safe(started, monkeypatch, capsys):
    def has_admin(*flags):
        return "/pause" in started(*flags)[0].openapi()["paths"]

    assert has_admin("--admin", "--enable-lora", "--max-lora-rank=16", "--max-loras=6")
    monkeypatch.setattr("kvfork.frontends.server.access.is_loopback", lambda _: False)
    assert not has_admin("--admin")
    assert "beyond loopback they need --admin-key" in capsys.readouterr().err
    monkeypatch.setenv("KVFORK_ADMIN_KEY", "secret")
    assert has_admin()


def test_the_command_loads_adapters(started, trained, tmp_path, monkeypatch):
    trained(r=2).save_pretrained(tmp_path)
    loaded = []
    monkeypatch.setattr(
        "kvfork.frontends.server.app.create_app", lambda llm, *_: loaded.extend(llm.client.loras)
    )
    started("--lora-modules", f"a={tmp_path}", json.dumps({"name": "b", "path": str(tmp_path)}))
    assert loaded == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--weight-transfer-config", '{"backend": "nccl"}'], "NCCL transfer is not supported"),
        (["--tensor-parallel-size", "2"], "one device"),
        (["--max-lora-rank", "4096"], "--max-lora-rank"),
        (["--lora-modules", "a"], "NAME=PATH"),
        (["--lora-modules", "a=x", "a=y"], "called 'a' already"),
        (["--logprobs-mode", "raw_logits"], "raw_logprobs or processed_logprobs"),
        (["--return-sampling-mask"], "needs --logprobs-mode"),
        (["--admin-key", " "], "admin key is empty"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(flags, cause, tmp_path, capsys):
    with suppress(SystemExit):
        main(["serve", str(tmp_path), "--port=0", *flags])
    assert cause in capsys.readouterr().err

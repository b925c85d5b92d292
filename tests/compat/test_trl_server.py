"""`rollout` against a server."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from grpo_trainers import CHATS, GAP, QUIET, TURN, check_logprobs, trainer_of, turns_in, with_tools
from peft import LoraConfig
from server.conftest import serving

from kvfork import AsyncLLM
from kvfork.client import wire
from kvfork.compat.trl import rollout

pytestmark = [QUIET, pytest.mark.slow]


@pytest.fixture
def remote(make_llm):
    """Starts a server, and gives its engine and a `rollout` that uses it."""

    def start(logprobs_mode="processed_logprobs", **engine):
        llm = make_llm(kind=AsyncLLM, merge=True, **engine)
        served = stack.enter_context(serving(llm, admin_key="key", logprobs_mode=logprobs_mode))
        return llm, partial(rollout, server=f"http://127.0.0.1:{served.port}", admin_key="key")

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("processed_logprobs", {"temperature": 0.8}),
        ("processed_logprobs", {"top_p": 0.9, "off_policy_mask_threshold": 0.5}),
        ("raw_logprobs", {"top_p": 0.9, "peft_config": LoraConfig(target_modules="all-linear")}),
    ],
)
def test_each_step_draws_from_the_trainers_weights(
    tiny_model, tmp_path, remote, monkeypatch, mode, settings
):
    (llm, function), encode, sent, turns = remote(mode), wire.encode, [], []

    def recorded(files):
        sent.append(b"".join(map(bytes, encode(files))))
        return iter(sent[-1:])

    def checked(prompts, trainer):
        found = function(prompts, trainer)
        check_logprobs(trainer, found)
        turns.extend(map(turns_in, found["env_mask"]))
        return found

    monkeypatch.setattr(wire, "encode", recorded)
    trainer = with_tools(tiny_model, tmp_path, checked, max_steps=2, **settings)
    trainer.train()
    assert llm.weights_version == 2
    assert max(turns) > 2
    assert [b"embed_tokens" in body for body in sent] == [True, "peft_config" not in settings]
    assert GAP not in trainer.state.log_history[0]


def test_it_draws_what_one_process_does(tiny_model, tmp_path, remote):
    _, function = remote(max_model_len=30)
    more = {"suppress_tokens": list(range(100, 200)), "min_new_tokens": 4, "stop_strings": ["a"]}
    settings = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.3, "generation_kwargs": more}
    trainer = trainer_of(tiny_model, tmp_path, ["a"], rollout, **settings)
    prompts, found = ["abc", "x" * 26, "abc", "x" * 40] * 3, []
    for one in function, partial(rollout, max_model_len=30):
        torch.manual_seed(0)
        found.append(one(prompts, trainer))
        del found[-1]["logprobs"]
    assert found[0] == found[1]
    assert len(set(map(tuple, found[0]["completion_ids"]))) == 10


def test_the_prefix_cache_spares_earlier_turns(tiny_model, tmp_path, remote):
    llm, function = remote()
    trainer = with_tools(tiny_model, tmp_path, generation_kwargs={"do_sample": False, **TURN})
    found = function(CHATS, trainer)
    tokens = sum(map(len, found["prompt_ids"] + found["completion_ids"]))
    later_turns = sum(map(turns_in, found["env_mask"])) - len(CHATS)
    assert later_turns > 8
    # Only whole blocks are found again.
    assert llm.stats().tokens_computed <= tokens + 16 * later_turns
    assert llm.stats().prefix_hit_tokens >= 32 * later_turns


def test_a_servers_lower_precision_is_logged(tiny_model, tmp_path, remote):
    _, function = remote(dtype="bfloat16")
    trainer = with_tools(tiny_model, tmp_path, function, max_steps=2)
    trainer.train()
    assert all(1e-3 < log[GAP] < 0.5 for log in trainer.state.log_history[:2])


def test_refusals(tiny_model, tmp_path, remote):
    _, function = remote()
    settings = {"top_p": 0.9, "temperature": 0.8, "off_policy_mask_threshold": 0.5}
    trainer = trainer_of(tiny_model, tmp_path, ["a"], function, **settings)
    with pytest.raises(TypeError, match="dtype is not rollout's to set"):
        function(["a"], trainer, dtype="bfloat16")
    with pytest.raises(ValueError, match="key"):
        function(["a"], trainer, admin_key="wrong")
    with pytest.raises(ValueError, match="a server scores only at 1"):
        function(["a"], trainer)

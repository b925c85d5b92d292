"""`rollout` inside a real GRPOTrainer, for one turn."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from grpo_trainers import GAP, QUIET, check_logprobs, recomputed, trainer_of
from peft import LoraConfig
from tiny import CONTEXT, EOS, save_tiny

from kvfork import SamplingParams
from kvfork.compat.trl import rollout
from kvfork.compat.trl.local import ENGINES

CHATS = [[{"role": "user", "content": text}] for text in ("abc", "hello")]
pytestmark = QUIET


@pytest.mark.parametrize(
    ("prompts", "settings"),
    [
        (["abc", "hello"], {"temperature": 0.7}),
        (["abc", "hello"], {"top_p": 0.8, "repetition_penalty": 1.2}),
        (CHATS, {"top_k": 5, "temperature": 1.3, "chat_template_kwargs": {"greeting": "hey"}}),
        (CHATS, {"peft_config": LoraConfig(target_modules="all-linear"), "beta": 0.1}),
    ],
)
def test_logprobs_are_the_trainers_own_at_every_step(tiny_model, tmp_path, prompts, settings):
    probes = []

    def checked(prompts, trainer):
        found = rollout(prompts, trainer)
        assert list(found) == ["prompt_ids", "completion_ids", "logprobs"]
        assert len({tuple(one) for one in found["completion_ids"]}) > 4
        check_logprobs(trainer, found)
        for completion in found["completion_ids"]:
            assert len(completion) == 9 or completion[-1] in trainer.eos_token_ids
        probes.append(recomputed(trainer, [5, 6], [7, 8, 9]))
        return found

    trainer = trainer_of(tiny_model, tmp_path, prompts, checked, **settings)
    trainer.train()
    assert len(probes) == 3
    assert (probes[0] - probes[2]).abs().max() > 0.05
    assert GAP not in trainer.state.log_history[0]
    longest = max(map(len, trainer._tokenize_prompts(prompts)[0]))
    assert ENGINES[trainer].stats().tokens_computed <= 3 * (2 * longest + 2 * 8 * 9)


def test_a_seed_gives_the_samples_of_generate(tiny_model, tmp_path, make_llm):
    trainer = trainer_of(tiny_model, tmp_path, ["a"], rollout)
    torch.manual_seed(5)
    seed, following = torch.randint(1 << 62, ()), torch.rand(())
    params = SamplingParams(n=3, seed=int(seed), max_tokens=9)
    first, second = make_llm().generate(["abc", "hello"], params)
    torch.manual_seed(5)
    found = rollout(["abc", "hello", "abc", "abc"], trainer)
    expected = first.outputs[0], second.outputs[0], *first.outputs[1:]
    assert found["completion_ids"] == [output.token_ids for output in expected]
    assert torch.rand(()) == following


def test_generation_kwargs_are_followed_or_refused(tiny_model, tmp_path):
    settings = {"generation_kwargs": {"max_new_tokens": 4, "min_new_tokens": 4}}
    trainer = trainer_of(tiny_model, tmp_path, ["a", "b"], rollout, **settings)
    assert list(map(len, rollout(["a", "b", "a"], trainer)["completion_ids"])) == [4] * 3
    with pytest.raises(ValueError, match="'image'"):
        rollout([[{"role": "user", "content": [{"type": "image"}]}]], trainer)
    with pytest.raises(TypeError, match="admin_key is for a server"):
        rollout(["a"], trainer, admin_key="key")
    trainer.args.generation_kwargs = {"typical_p": 0.5}
    with pytest.raises(ValueError, match="typical_p"):
        rollout(["a"], trainer)


@pytest.mark.parametrize(
    ("options", "limit"), [({}, CONTEXT), ({"max_model_len": 40}, 40), ({"num_blocks": 4}, 64)]
)
def test_a_long_prompt_gets_the_room_that_is_left(tiny_model, tmp_path, caplog, options, limit):
    lengths = 2, limit - 3, limit - 1, limit, limit + 5
    prompts = ["x" * (length - 1) for length in lengths]
    settings = {"generation_kwargs": {"min_new_tokens": 9}, "max_steps": 1, "num_generations": 2}
    function = partial(rollout, **options)
    trainer = trainer_of(
        tiny_model, tmp_path, prompts, function, per_device_train_batch_size=10, **settings
    )
    found = function(prompts, trainer)
    assert found["env_mask"] == [[1] * 9, [1] * 3, [1], [0], [0]]
    assert found["completion_ids"][3:] == [[EOS], [EOS]]
    assert list(map(len, found["prompt_ids"])) == [min(one, limit - 1) for one in lengths]
    assert f"A prompt of {limit + 5} tokens leaves no room" in caplog.text
    check_logprobs(trainer, found)
    trainer.train()
    assert trainer.state.log_history[0]["completions/mean_length"] == pytest.approx(13 / 5)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_in_float32_keeps_its_small_updates(tmp_path, tied):
    model = save_tiny(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=tied)
    trainer = trainer_of(model, tmp_path, ["abc", "hello"], rollout, cast_lm_head_to_fp32=True)
    trainer.train()
    check_logprobs(trainer, rollout(["abc"] * 4, trainer), tolerance=0.2)
    before = ENGINES[trainer].next_logprobs("abc")
    head = trainer.model.lm_head.weight.data
    head.copy_(head.bfloat16())
    rollout(["abc"], trainer)
    assert not torch.equal(ENGINES[trainer].next_logprobs("abc"), before)


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"top_p": 0.9}, 1),
        ({"top_p": 0.9, "off_policy_mask_threshold": 0.5}, 1),
        ({"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.1, "temperature": 0.7}, 1),
        ({"top_p": 0.9, "temperature": 0.7, "off_policy_mask_threshold": 0.5}, 2),
    ],
)
def test_only_logprobs_that_are_read_may_cost_a_pass(tiny_model, tmp_path, settings, passes):
    function = partial(rollout, prefix_cache=False)
    settings = {**settings, "generation_kwargs": {"min_new_tokens": 9}}
    trainer = trainer_of(tiny_model, tmp_path, ["a"], function, **settings)
    found = function(["xyz"], trainer)
    assert ENGINES[trainer].stats().tokens_computed == passes * (4 + 8)
    if passes == 2 or trainer.temperature == 1:
        check_logprobs(trainer, found)


@pytest.mark.parametrize("peft_config", [None, LoraConfig(target_modules="all-linear")])
def test_sleep_mode_gives_the_weights_back_between_steps(tiny_model, tmp_path, peft_config):
    settings = {"vllm_enable_sleep_mode": True, "peft_config": peft_config, "max_steps": 2}
    trainer = trainer_of(tiny_model, tmp_path, ["abc", "hello"], rollout, **settings)
    trainer.train()
    check_logprobs(trainer, rollout(["abc"] * 2, trainer))
    with pytest.raises(ValueError, match="released"):
        ENGINES[trainer].generate("abc")


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its rows are whole groups of quantised weights."""
    return save_tiny(tmp_path_factory.mktemp("wide"), hidden_size=64, intermediate_size=128)


@pytest.mark.parametrize(
    ("options", "settings", "mode"),
    [
        ({"quantization": "int4"}, {"top_p": 0.9, "temperature": 0.8}, "token_truncate"),
        ({"kv_dtype": "int8"}, {"vllm_importance_sampling_mode": "token_mask"}, "token_mask"),
        ({"dtype": "bfloat16"}, {}, "sequence_mask"),
        ({"dtype": "bfloat16"}, {"loss_type": "vespo"}, "token_truncate"),
    ],
)
def test_lower_precision_is_logged(wide_model, tmp_path, options, settings, mode):
    gaps = []

    def measured(prompts, trainer):
        found = rollout(prompts, trainer, **options)
        each = zip(*found.values(), strict=True)
        apart = [recomputed(trainer, *ids) - torch.tensor(logprobs) for *ids, logprobs in each]
        gaps.append(torch.cat(apart).abs().max().item())
        return found

    trainer = trainer_of(wide_model, tmp_path, ["abc", "hello"], measured, max_steps=2, **settings)
    trainer.train()
    assert trainer.vllm_importance_sampling_mode == mode
    assert min(gaps) > 5e-3
    assert [log[GAP] for log in trainer.state.log_history[:2]] == pytest.approx(gaps, abs=1e-3)


@pytest.mark.parametrize("corrected", [True, False])
def test_the_loss_is_weighed_by_the_ratio_of_probabilities(wide_model, tmp_path, corrected):
    function = partial(rollout, quantization="int4")
    settings = {"vllm_importance_sampling_correction": corrected, "loss_type": "bnpo"}
    trainer = trainer_of(wide_model, tmp_path, ["abc"], function, **settings)
    batch = trainer._generate_and_score_completions([{"prompt": "abc"} for _ in range(8)])
    names = "prompt_ids", "completion_ids", "sampling_per_token_logps", "completion_mask"
    weights = [
        (recomputed(trainer, prompt.tolist(), ids.tolist()) - logprobs).exp().clamp(max=3) * mask
        for prompt, ids, logprobs, mask in zip(*map(batch.get, names), strict=True)
    ]
    mask, advantages = batch["completion_mask"], batch["advantages"][:, None]
    with_ratios, without = (
        -(w * advantages).sum() / mask.sum() for w in (torch.stack(weights), mask)
    )
    assert abs(with_ratios - without) > 0.01
    loss = trainer.compute_loss(trainer.model, batch).item()
    assert loss == pytest.approx(float(with_ratios if corrected else without), abs=1e-4)


@pytest.mark.parametrize("name", ["grpo.py", "grpo_tools.py"])
def test_an_example_trains(tiny_model, tmp_path, monkeypatch, capsys, name):
    arguments = ["--model", tiny_model, "--steps=2", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out.count("'reward'") == 2

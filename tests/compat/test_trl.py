"""`rollout` inside a real GRPOTrainer."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny import tiny_tokenizer
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from kvfork.compat import trl

CHATS = [[{"role": "user", "content": text}] for text in ("abc", "hello")]
pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


def trainer_of(model, folder, prompts, rollout, peft_config=None, **settings):
    usual = {
        "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 9,
        "max_steps": 3, "learning_rate": 1e-2, "bf16": False, "use_cpu": True,
        "save_strategy": "no", "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    return GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(model),
        lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
        GRPOConfig(str(folder), **usual | settings),
        Dataset.from_dict({"prompt": prompts}),
        processing_class=tiny_tokenizer(),
        peft_config=peft_config,
        rollout_func=rollout,
    )


@torch.no_grad()
def recomputed(trainer, prompt, completion):
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / trainer.temperature).log_softmax(-1)[range(len(completion)), completion]


@pytest.mark.parametrize(
    ("prompts", "settings"),
    [
        (["abc", "hello"], {"temperature": 0.7}),
        (CHATS, {"top_k": 5, "temperature": 1.3, "chat_template_kwargs": {"greeting": "hey"}}),
        (CHATS, {"peft_config": LoraConfig(target_modules="all-linear"), "beta": 0.1}),
    ],
)
def test_logprobs_are_the_trainers_own_at_every_step(tiny_model, tmp_path, prompts, settings):
    probes = []

    def checked(prompts, trainer):
        found = trl.rollout(prompts, trainer)
        assert found["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        assert len({tuple(one) for one in found["completion_ids"]}) > 4
        for prompt, completion, logprobs in zip(*found.values(), strict=True):
            assert logprobs == pytest.approx(recomputed(trainer, prompt, completion), abs=1e-3)
            assert len(completion) == 9 or completion[-1] in trainer.eos_token_ids
        probes.append(recomputed(trainer, [5, 6], [7, 8, 9]))
        return found

    trainer = trainer_of(tiny_model, tmp_path, prompts, checked, **settings)
    trainer.train()
    assert len(probes) == 3
    assert (probes[0] - probes[2]).abs().max() > 0.05
    engine = trl._ENGINES[trainer]
    longest = max(map(len, trainer._tokenize_prompts(prompts)[0]))
    assert engine.stats().tokens_computed <= 3 * (2 * longest + 2 * 8 * 9)


def test_generation_kwargs_are_followed_or_refused(tiny_model, tmp_path):
    settings = {"generation_kwargs": {"max_new_tokens": 4, "min_new_tokens": 4}}
    trainer = trainer_of(tiny_model, tmp_path, ["a", "b"], trl.rollout, **settings)
    assert list(map(len, trl.rollout(["a", "b", "a"], trainer)["completion_ids"])) == [4] * 3
    trainer.args.generation_kwargs = {"typical_p": 0.5}
    with pytest.raises(ValueError, match="typical_p"):
        trl.rollout(["a"], trainer)


def test_the_example_trains(tiny_model, tmp_path, monkeypatch, capsys):
    arguments = ["--model", tiny_model, "--steps=2", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["grpo.py", *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo.py"), run_name="__main__")
    assert capsys.readouterr().out.count("'reward'") == 2

"""TRL's GRPOTrainer on a tiny model, and its logprobs as the oracle."""

from itertools import groupby

import pytest
import torch
from datasets import Dataset
from tiny import tiny_tokenizer
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from kvfork.compat.trl import rollout

QUIET = pytest.mark.filterwarnings("ignore:You are using .(rollout_func|environment_factory)")
CHATS = [[{"role": "user", "content": f"question {number}"}] for number in range(8)]
TURN = {"max_new_tokens": 8}
GAP = "sampling/sampling_logp_difference/max"
_OF_THE_TRAINER = ("peft_config", "tools", "environment_factory")
# In a reply, each of the letters a to d is a call of the tool of that name.
_LETTER_CALLS = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant:",
    "fields": {
        "tool_calls": {
            "open_pattern": "(?P<name>[a-d])",
            "close_pattern": r"[\s\S]",
            "repeats": True,
            "content": "text",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": {}}},
        },
        "content": {"close": "<end>", "content": "text"},
    },
}
_TOOL_TEMPLATE = (
    "<s>{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def trainer_of(model, folder, rows, function, reward=None, **settings):
    """`rows` are prompts, or columns. With tools, a random model calls one in most replies."""
    usual = {
        "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 9,
        "max_steps": 3, "learning_rate": 1e-2, "bf16": False, "use_cpu": True, "logging_steps": 1,
        "save_strategy": "no", "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    own = {name: settings.pop(name) for name in _OF_THE_TRAINER if name in settings}
    tokenizer = tiny_tokenizer()
    if own.keys() - {"peft_config"}:
        tokenizer.chat_template, tokenizer.response_template = _TOOL_TEMPLATE, _LETTER_CALLS
    return GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(model),
        reward or any_reward,
        GRPOConfig(str(folder), **usual | settings),
        Dataset.from_dict(rows if isinstance(rows, dict) else {"prompt": rows}),
        processing_class=tokenizer,
        rollout_func=function,
        **own,
    )


def with_tools(model, folder, function=rollout, **settings):
    usual = {
        "tools": tools_that_record([]),
        "max_completion_length": 400,
        "generation_kwargs": TURN,
    }
    return trainer_of(model, folder, CHATS, function, **usual | settings)


def tools_that_record(calls):
    def a() -> int:
        """Count."""
        calls.append("a")
        return calls.count("a")

    async def b() -> str:
        """Wait."""
        calls.append("b")
        return "done"

    def c() -> str:
        """Fail."""
        calls.append("c")
        raise RuntimeError("no")

    return [a, b, c]


def turns_in(mask):
    return sum(drawn for drawn, _ in groupby(mask))


def any_reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


@torch.no_grad()
def recomputed(trainer, prompt, completion):
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    logprobs = (logits.float() / trainer.temperature).log_softmax(-1)
    return logprobs[range(len(completion)), completion]


def check_logprobs(trainer, found, tolerance=1e-3):
    for index, completion in enumerate(found["completion_ids"]):
        expected = recomputed(trainer, found["prompt_ids"][index], completion)
        if "env_mask" in found:
            expected *= torch.tensor(found["env_mask"][index])
        assert found["logprobs"][index] == pytest.approx(expected.tolist(), abs=tolerance)

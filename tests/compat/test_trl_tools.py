"""`rollout` over many turns. The oracle is a trainer that generates with transformers."""

from functools import partial

import pytest
from grpo_trainers import (
    CHATS,
    QUIET,
    TURN,
    any_reward,
    check_logprobs,
    tools_that_record,
    trainer_of,
    turns_in,
    with_tools,
)
from peft import LoraConfig
from tiny import EOS

from kvfork.compat.trl import rollout
from kvfork.compat.trl.local import ENGINES

pytestmark = [QUIET, pytest.mark.slow]


class Counter:
    def reset(self, start, **_):
        self._count = start
        return f" from {start}"

    def a(self) -> str:
        """Count, with results of unlike lengths."""
        self._count += 1
        return "i" * (self._count % 5 * 6)

    def get_reward(self):
        return float(self._count)


class Echo:
    def reset(self, **_):
        pass

    async def d(self) -> str:
        """Answer."""
        return "echo"


def trained(model, folder, function, environments, settings):
    """All that a user sees of one greedy step."""
    seen, calls = {}, []

    def reward(prompts, completions, completion_ids, **_):
        seen.update(prompts=prompts, completions=completions, ids=completion_ids)
        return [float(index % 3) for index in range(len(prompts))]

    rows = {"prompt": CHATS, "start": list(range(8)), "environment": ["counter", "echo"] * 4}
    trainer = trainer_of(
        model, folder, rows, function, reward, num_generations=2, per_device_train_batch_size=16,
        max_steps=1, generation_kwargs={"do_sample": False, **TURN},
        tools=tools_that_record(calls)[bool(environments) :], environment_factory=environments,
        **settings,
    )  # fmt: skip
    if function:
        trainer.model.generate = None
    trainer.train()
    log = {key: value for key, value in trainer.state.log_history[0].items() if "time" not in key}
    masks = sorted(trainer._buffered_inputs[0]["tool_mask"].tolist())
    return seen | {"calls": calls, "masks": masks}, log


@pytest.mark.parametrize(
    ("environments", "settings"),
    [
        (None, {"max_completion_length": 160}),
        (None, {"max_completion_length": 30}),
        (None, {"max_completion_length": 300, "max_tool_calling_iterations": 1}),
        (Counter, {"max_completion_length": 100}),
        ({"counter": Counter, "echo": Echo}, {"max_completion_length": 160}),
    ],
)
def test_a_step_is_that_of_trls_own_loop(tiny_model, tmp_path, environments, settings):
    seen, log = trained(tiny_model, tmp_path, rollout, environments, settings)
    expected, expected_log = trained(tiny_model, tmp_path, None, environments, settings)
    assert seen == expected
    assert log == pytest.approx(expected_log, rel=1e-4, abs=1e-6)
    assert 0 < log["tools/failure_frequency"] < 1
    assert len(set(map(len, seen["completions"]))) > 1


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "peft_config": LoraConfig(target_modules="all-linear")},
        {"temperature": 0.8, "top_p": 0.9, "off_policy_mask_threshold": 0.5},
    ],
)
def test_logprobs_are_the_trainers_own_in_every_turn(tiny_model, tmp_path, settings):
    turns = []

    def checked(prompts, trainer):
        found = rollout(prompts, trainer)
        check_logprobs(trainer, found)
        turns.append(max(turns_in(mask) for mask in found["env_mask"]))
        return found

    with_tools(tiny_model, tmp_path, checked, max_steps=2, **settings).train()
    assert len(turns) == 2
    assert min(turns) > 2


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_six_turns_compute_each_token_once(tiny_model, tmp_path, backend):
    others = [token for token in range(320) if token not in range(259, 267)]  # Not "aa" to "ah".
    turn = {"max_new_tokens": 3, "suppress_tokens": others}
    trainer = with_tools(
        tiny_model, tmp_path, generation_kwargs=turn, max_tool_calling_iterations=5
    )
    found = rollout([CHATS[0]] * 8, trainer, backend=backend, prefix_cache=False)
    assert {turns_in(mask) for mask in found["env_mask"]} == {6}
    # A token is computed for the logits that follow it, once for all that share what is before it.
    chats = [found["prompt_ids"][0] + completion for completion in found["completion_ids"]]
    distinct = {tuple(chat[:end]) for chat in chats for end in range(1, len(chat))}
    assert ENGINES[trainer].stats().tokens_computed == len(distinct)


def test_a_result_that_passes_the_engines_context_is_dropped(tiny_model, tmp_path):
    seen = {}

    def reward(completions, completion_ids, **_):
        seen.update(messages=completions, ids=completion_ids)
        return any_reward(completion_ids)

    def step(function, context):
        turn = {"do_sample": False, **TURN}
        trainer = with_tools(tiny_model, tmp_path, function, reward=reward, generation_kwargs=turn)
        trainer.model.config.max_position_embeddings = context
        batch = trainer._generate_and_score_completions([{"prompt": chat} for chat in CHATS])
        room = 90 - batch["prompt_mask"][0].sum()  # transformers' last turn may pass the context.
        roles = [[message["role"] for message in said] for said in seen["messages"]]
        return roles, [ids[:room] for ids in seen["ids"]], batch["tool_mask"][:, :room].tolist()

    found = step(partial(rollout, max_model_len=90), 512)
    assert found == step(None, 90)
    assert max(map(len, seen["ids"])) > max(map(len, found[1])) > min(map(len, found[1]))
    assert found[0] != step(rollout, 512)[0]


def test_a_prompt_with_no_room_calls_nothing(tiny_model, tmp_path):
    trainer = with_tools(tiny_model, tmp_path)
    found = rollout([[{"role": "user", "content": "x" * 600}], *CHATS], trainer)
    assert (found["completion_ids"][0], found["env_mask"][0]) == ([EOS], [0])
    check_logprobs(trainer, found)


def test_a_call_beside_the_trainer_leaves_its_own_loop_working(tiny_model, tmp_path):
    trainer = with_tools(tiny_model, tmp_path, None, generation_kwargs={"do_sample": False, **TURN})
    trainer.tools[0] = trainer._standalone_tools[0] = trainer.tools[1]  # One that does not count.
    found = rollout(CHATS, trainer)
    batch = trainer._generate_and_score_completions([{"prompt": chat} for chat in CHATS])
    kept = zip(batch["completion_ids"], batch["completion_mask"].bool(), strict=True)
    assert [ids[mask].tolist() for ids, mask in kept] == found["completion_ids"]


def test_what_cannot_work_with_tools_is_refused(tiny_model, tmp_path):
    def cut(prompts, trainer):
        found = rollout(prompts, trainer)
        return found | {"completion_ids": [ids[:2] for ids in found["completion_ids"]]}

    def a() -> list:
        """Look."""
        return [{"type": "image", "image": "a picture"}]

    with pytest.raises(ValueError, match="completions unchanged"):
        with_tools(tiny_model, tmp_path, cut).train()
    trainer = with_tools(tiny_model, tmp_path, tools=[a])
    with pytest.raises(ValueError, match="a tool returned an image"):
        trainer.train()
    assert ENGINES[trainer].stats().blocks_used == 0
    with pytest.raises(ValueError, match="list of messages"):
        rollout(["text"], trainer)
    with pytest.raises(ValueError, match="whole batch"):
        rollout(CHATS, with_tools(tiny_model, tmp_path, environment_factory=Echo))

"""`return_routed_experts`, against the experts that transformers runs."""

import json
from dataclasses import asdict, replace

import pytest
from any_drafts import AnyDrafts
from families import saved
from loras import routes_under
from tiny import prompt_of, reference, save_tiny

from kvfork import SamplingParams

PARAMS = SamplingParams(
    n=3, seed=0, max_tokens=14, top_k=2, stop_token_ids=range(0, 320, 9), return_routed_experts=True
)
PROMPT = prompt_of(21)
SPARSE = [
    "qwen3_moe", "gpt_oss", "gemma4_moe", "qwen3_5_moe", "glm4_moe", "lfm2_moe", "mixtral",
    "qwen3_next",
]  # fmt: skip


@pytest.mark.parametrize("name", SPARSE)
def test_each_token_but_the_last_has_its_experts(make_llm, backend, name):
    llm = make_llm(saved(name), backend=backend, max_batch_tokens=8)
    [plain] = llm.generate([PROMPT], replace(PARAMS, return_routed_experts=False))
    [result] = llm.generate([PROMPT], PARAMS)
    for output, other in zip(result.outputs, plain.outputs, strict=True):
        assert (output.token_ids, other.routed_experts) == (other.token_ids, None)
        assert backend == "torch" or output.token_logprobs == other.token_logprobs
        expected = routes_under(reference(saved(name)), PROMPT + output.token_ids)
        assert output.routed_experts == expected
    assert json.loads(json.dumps(asdict(result)))["outputs"][-1]["routed_experts"] == expected


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("seed", range(4))
def test_however_the_engine_runs_them(make_llm, monkeypatch, name, seed):
    def work(llm):
        params, found = replace(PARAMS, seed=seed), []
        for one in params, replace(params, logits_processors=[lambda _, logits: logits]):
            found += [(PROMPT, output) for output in llm.generate([PROMPT], one)[0].outputs]
        last = [delta for delta in llm.stream(PROMPT, params) if delta.finish_reason]
        assert {d.index: d.routed_experts for d in last} == {
            output.index: output.routed_experts for _, output in found[:3]
        }
        [vote] = llm.vote([PROMPT], lambda one: len(one.token_ids), replace(params, n=9))
        found += [(PROMPT, output) for output in vote.result.outputs]
        level = llm.branch(PROMPT).fork(3)
        for turn in range(4):
            before = [branch.token_ids for branch in level]
            outputs = llm.extend(level, replace(params, n=1, return_routed_experts=turn != 1))
            found += zip(before, outputs, strict=True) if turn != 1 else ()
            level[0].rewind(1)
            level[0].append([5, 6])
            level = [level[0], *level[1].fork(2)]
        [result] = llm.generate(level[:1], params)
        return found + [(result.prompt_token_ids, output) for output in result.outputs]

    AnyDrafts(monkeypatch, seed, most=4)
    found = work(make_llm(saved(name)))
    tight = {"num_blocks": 24 if name == "qwen3_moe" else 90, "block_size": 4}
    llm = make_llm(saved(name), overlap=seed % 2, merge=seed > 1, speculate=True, **tight)
    assert work(llm) == found
    assert llm.stats().tokens_accepted
    for before, output in found[::2]:
        expected = routes_under(reference(saved(name)), before + output.token_ids)
        assert output.routed_experts == expected


def test_what_is_known_is_not_computed_again(make_llm):
    llm, params = make_llm(saved("qwen3_moe")), replace(PARAMS, n=1, stop_token_ids=[])
    branch = llm.branch(prompt_of(70))
    for _ in range(3):
        [output] = llm.extend(branch, params)
    assert llm.stats().tokens_computed == len(output.routed_experts) == len(branch.token_ids) - 1
    [whole] = llm.generate([prompt_of(70)], params)[0].outputs
    assert not llm.stats().prefix_hit_tokens
    [rest] = llm.generate([prompt_of(70)], replace(params, routed_experts_prompt_start=66))
    assert rest.outputs[0].routed_experts == whole.routed_experts[66:]
    assert llm.stats().prefix_hit_tokens == 64


def test_refusals(make_llm, tmp_path):
    for llm in (
        make_llm(),
        make_llm(save_tiny(tmp_path, "olmoe", num_experts=3, num_experts_per_tok=2)),
    ):
        with pytest.raises(ValueError, match="return_routed_experts needs a native family"):
            llm.generate([PROMPT], PARAMS)
    with pytest.raises(ValueError, match="past the prompt's 21"):
        make_llm(saved("gpt_oss")).generate(
            [PROMPT], replace(PARAMS, routed_experts_prompt_start=22)
        )

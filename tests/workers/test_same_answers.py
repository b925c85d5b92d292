"""Through any number of workers, a seed gives what one engine gives."""

import asyncio
import enum
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from classifiers import judge
from families import saved
from formats import HI, tokenizer_of
from near_workers import all_up, busy, computed, kill, remotes
from steps import wait_until
from tiny import check_pool, prompt_of

from kvfork import AsyncLLM, BeamSearchParams, SamplingParams, StructuredOutputsParams
from kvfork.compat import vllm

PARAMS = SamplingParams(n=3, max_tokens=9, seed=0, top_logprobs=2, stop=["ab"])
DIGITS = StructuredOutputsParams(regex="[0-9]{4,30}")


@pytest.mark.parametrize("workers", [2, 3])
def test_each_call(pair, workers):
    one, many = pair(workers=workers)
    prompts = [prompt_of(5 + 7 * at) for at in range(6)] * 2
    for call in (
        lambda llm: llm.generate(prompts, PARAMS),
        lambda llm: llm.chat([HI, HI], replace(PARAMS, structured_outputs=DIGITS)),
        lambda llm: llm.beam_search(prompts[:3], BeamSearchParams(beam_width=3, max_tokens=4)),
        lambda llm: llm.vote(prompts[:3], "[a-c]", replace(PARAMS, n=12), cut_off=True),
        lambda llm: llm.score(prompts[:3], ["ab", "abc", ""]),
        lambda llm: llm.next_logprobs(prompts[:3]).tolist(),
        lambda llm: llm.hidden_states(prompts[:3]).tolist(),
        lambda llm: sorted(llm.stream("abc", PARAMS), key=lambda delta: delta.index),
        lambda llm: llm.generate([], PARAMS),
    ):
        assert call(many) == call(one)
    assert all(computed(many))
    assert many.stats().blocks_used == 0
    assert many.stats().blocks_total == workers * one.stats().blocks_total


@pytest.mark.parametrize("length", [16, 21])
@pytest.mark.parametrize("more", [{"n": 100}, {"n": 3, "best_of": 100}])
def test_a_large_n_is_split(pair, length, more):
    one, many = pair(workers=3)
    params = replace(PARAMS, ignore_eos=True, stop=[], **more)
    assert many.generate([prompt_of(length)], params) == one.generate([prompt_of(length)], params)
    assert max(computed(many)) < 0.4 * one.stats().tokens_computed


def test_split_samples_keep_the_ids_of_their_tool_calls(pair, chat_model):
    one, many = pair(chat_model, tokenizer=tokenizer_of("llama3"))
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    given = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    params = SamplingParams(n=40, max_tokens=80, seed=0)
    [found] = many.chat(HI, params, **given)
    assert found.outputs == one.chat(HI, params, **given)[0].outputs
    assert len({output.message["tool_calls"][0]["id"] for output in found.outputs}) == 40
    assert all(computed(many))


def test_users_functions_run_in_their_own_process(pair):
    one, many = pair()
    kind, lock, seen = enum.Enum("Kind", "EVEN ODD"), threading.Lock(), []  # None can be pickled.

    def answer(output):
        with lock:
            return kind(1 + output.token_ids[0] % 2)

    def processor(tokens, logits):
        seen.append(len(tokens))
        return logits.flip(0)

    for call in (
        lambda llm: llm.vote(["a", "b"], answer, replace(PARAMS, n=9), weight=lambda _: 2),
        lambda llm: llm.generate(["a", "b"], replace(PARAMS, logits_processors=[processor])),
    ):
        assert call(many) == call(one)
    assert sorted(seen[: len(seen) // 2]) == sorted(seen[len(seen) // 2 :])

    with pytest.raises(ZeroDivisionError):
        many.vote("a", lambda _: 1 / 0, PARAMS)
    with pytest.raises(RuntimeError, match="cannot wait for that LLM"):
        many.vote("a", lambda _: many.generate("b"), PARAMS)
    with pytest.raises(TypeError, match="must return a tensor"):
        many.generate("a", replace(PARAMS, logits_processors=[lambda *_: 3]))
    assert many.stats().blocks_used == 0


def test_rewards(pair):
    one, many = pair(judge()[1])
    texts = ["abc", "abd", "zz"]
    found, expected = (llm.rewards([*texts, llm.branch("abcd")]) for llm in (many, one))
    assert torch.equal(found, expected)


def test_tasks_share_the_workers(pair, make_llm):
    one, many = make_llm(), make_llm(kind=AsyncLLM, data_parallel_size=2)

    async def run():
        return await asyncio.gather(*(many.generate([text], PARAMS) for text in "abcdef"))

    assert asyncio.run(run()) == [one.generate([text], PARAMS) for text in "abcdef"]
    assert all(computed(many))


def grow(llm, seed, between=lambda rng: None):
    """Random work on a few trees. Returns all that can be seen of it."""
    rng, seen = random.Random(seed), []
    branches = [llm.branch(prompt_of(20 + at)) for at in range(3)]
    for _ in range(40):
        between(random.Random(rng.random()))
        branch, draw = rng.choice(branches), rng.random()
        params = SamplingParams(max_tokens=rng.randint(1, 6), seed=0, top_k=3)
        if draw < 0.25:
            branches += branch.fork(rng.randint(1, 3))
        elif draw < 0.5:
            seen.append(llm.extend(rng.sample(branches, min(4, len(branches))), params))
        elif draw < 0.6:
            branch.constrain(None)
            branch.append(prompt_of(rng.randint(1, 20)))
        elif draw < 0.7:
            branch.rewind(rng.randrange(len(branch.token_ids)))
        elif draw < 0.75:
            branch.constrain(DIGITS)
        elif draw < 0.85:
            seen.append(llm.generate(branch, replace(params, n=2))[0].outputs)
        elif draw < 0.9:
            seen.append(llm.score(branch, ["ab", "c"]))
        elif len(branches) > 2:
            branches.remove(branch)
    return seen, [(one.token_ids, one.token_logprobs, one.finished) for one in branches]


@pytest.mark.parametrize(
    ("family", "merge"),
    [("llama2", True), ("gemma2", False), ("qwen3_5", True), ("qwen3_5", False)],
)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.grid("4")
def test_trees_while_workers_die(pair, seed, family, merge):
    one, many = pair(saved(family), merge=merge, num_blocks=256)

    def between(rng):
        if rng.random() < 0.1:
            all_up(many)
            kill(many, rng.choice(remotes(many)))

    assert grow(many, seed, between) == grow(one, seed)
    all_up(many)
    assert many.stats().blocks_used == 0
    assert not any(remote.worker.branches for remote in remotes(many))
    check_pool(many)


@pytest.mark.parametrize("family", ["llama2", "qwen3_5"])
def test_a_tree_stays_on_one_worker_and_costs_what_it_would_alone(pair, family):
    one, many = pair(saved(family), prefix_cache=False)
    params = SamplingParams(max_tokens=5, seed=0, ignore_eos=True)

    def search(llm):
        kept = level = [llm.branch(prompt_of(50))]
        for _ in range(3):
            for branch in level:
                branch.append("abc")
            level = [child for branch in level for child in branch.fork(2)]
            llm.extend(level, params)
            kept = kept + level
        return kept

    kept = search(many), search(one)
    assert sorted(computed(many)) == [0, one.stats().tokens_computed]
    assert many.stats().blocks_used == one.stats().blocks_used

    kill(many, remotes(many)[computed(many).index(max(computed(many)))], stays_down=True)
    one.release_cache()
    before = one.stats().tokens_computed
    assert many.extend(kept[0][-8:], params) == one.extend(kept[1][-8:], params)
    assert many.stats().tokens_computed - before == one.stats().tokens_computed - before


def test_separate_trees_spread_out(pair):
    one, many = pair()
    for llm in one, many:
        forks = [fork for at in range(4) for fork in llm.branch(prompt_of(30, at)).fork(4)]
        llm.extend(forks, SamplingParams(max_tokens=4, ignore_eos=True))
    assert computed(many) == [one.stats().tokens_computed // 2] * 2


def test_the_turns_of_a_conversation_meet(pair):
    one, many = pair(workers=3)
    params = SamplingParams(max_tokens=40, seed=0, ignore_eos=True)
    for llm in one, many:
        talks = [[3 + at] for at in range(5)]  # So all that a turn can find is the last answer.
        for _ in range(3):
            results = llm.generate(talks, params)
            talks = [one.prompt_token_ids + one.outputs[0].token_ids + [7] for one in results][::-1]
    assert many.stats().prefix_hit_tokens == one.stats().prefix_hit_tokens > 0
    assert all(computed(many))


def test_what_needs_one_engine_is_refused_by_name(pair, tmp_path):
    _, many = pair()
    for name, call in {
        "tree": many.tree,
        "save": lambda: many.save(many.branch("a"), tmp_path / "a"),
        "load": lambda: many.load(tmp_path / "a"),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} needs one engine.*data_parallel_size"):
            call()
    with pytest.raises(ValueError, match="a worker's pool holds 32: give more kv_memory"):
        pair(num_blocks=2)[1].generate([prompt_of(40)])
    many.close()
    with pytest.raises(ValueError, match="closed"):
        many.generate("a")


def test_vllms_arguments(near_workers, tiny_model):
    params, own = vllm.SamplingParams(n=2, seed=1, logprobs=1), {"num_blocks": 64, "threads": 1}
    one, many = (vllm.LLM(tiny_model, data_parallel_size=size, **own) for size in (1, 2))
    with one.engine, many.engine:
        found, expected = (llm.generate(["a", "b"], params, use_tqdm=False) for llm in (many, one))
        assert [result.outputs for result in found] == [result.outputs for result in expected]
        assert all(computed(many.engine))
    for name in "tensor_parallel_size", "pipeline_parallel_size":
        with pytest.warns(UserWarning, match=f"{name}=2 .*must fit one device"):
            vllm.LLM(tiny_model, **{name: 2}, **own).engine.close()


def test_a_users_own_classes_stay_at_home(pair):
    """These cannot be pickled, as those of a script cannot be found in a worker."""
    one, many = pair()
    word = enum.Enum("Word", {"A": "abc", "B": "de"}, type=str)
    grammar, beams = (
        type("Own", (kind,), {}) for kind in (StructuredOutputsParams, BeamSearchParams)
    )
    params = replace(PARAMS, stop=[word.B], cache_salt=word.A)
    for call in (
        lambda llm: llm.generate("a", params),
        lambda llm: llm.generate("a", replace(params, structured_outputs=grammar(choice=[*word]))),
        lambda llm: llm.beam_search("a", beams(beam_width=2, max_tokens=3)),
    ):
        assert call(many) == call(one)


def test_freeing_a_branch_ends_its_extend(pair, steps):
    _, many = pair()
    branch = many.branch("a")
    steps.hold(2)
    with ThreadPoolExecutor(1) as pool:
        growing = pool.submit(many.extend, branch, SamplingParams(max_tokens=99, ignore_eos=True))
        steps.await_held()
        branch.free()
        wait_until(lambda: busy(many)[0].client._thread.inbox)
        steps.release()
    [output] = growing.result()
    assert (output.finish_reason, len(output.token_ids)) == ("abort", 3)

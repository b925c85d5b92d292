"""`rewards`: what it takes, what it costs, and how it goes with the other calls."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from classifiers import assert_close, classifier, judge, rewards_under
from hypothesis import given, settings
from hypothesis import strategies as st
from steps import wait_until
from tiny import EOS, VOCAB, check_pool, prompt_of, tiny_tokenizer
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from kvfork import LLM, AsyncLLM, SamplingParams

CHAT = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "de"}]


def cost(llm, prompts):
    before = llm.stats().tokens_computed
    return llm.rewards(prompts), llm.stats().tokens_computed - before


def distinct(prompts):
    return len({tuple(one[: at + 1]) for one in prompts for at in range(len(one))})


def test_it_takes_every_kind_of_prompt(make_llm):
    (model, folder), tokenizer = judge(), tiny_tokenizer()
    llm, policy = make_llm(folder), make_llm()
    text, chat = tokenizer.encode("abc"), tokenizer.apply_chat_template(CHAT)["input_ids"]
    grown = llm.branch(CHAT[:1])
    grown.append_messages(CHAT[1:])
    ended = [*text, EOS]
    given = ["abc", text, llm.branch(ended), policy.branch(ended), CHAT, llm.branch(CHAT), grown]
    found = llm.rewards(given)
    assert_close(found, rewards_under(model, [text] * 4 + [chat] * 3))
    assert torch.equal(found[:4], found[:1].expand(4, 3))
    assert torch.equal(llm.rewards(CHAT), found[4:5])
    assert (llm.rewards([]).shape, found.dtype) == ((0, 3), torch.float32)
    assert torch.equal(asyncio.run(make_llm(folder, AsyncLLM).rewards([text])), found[:1])
    grown.append_messages(CHAT)
    assert grown.token_ids == tokenizer.apply_chat_template(CHAT * 2)["input_ids"]


def test_a_text_ends_as_its_tokenizer_ends_it(make_llm):
    model, tokenizer = judge()[0], tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A <end>", special_tokens=[("<s>", 0), ("<end>", 2)]
    )
    found = make_llm(model, tokenizer=tokenizer).rewards("abc")
    assert_close(found, rewards_under(model, [tokenizer.encode("abc")]))


@pytest.mark.parametrize("owner", ["nobody", "itself", "another"])
def test_64_samples_compute_their_prompt_once(make_llm, owner):
    model = classifier(max_position_embeddings=4096, num_hidden_layers=1)
    llm, prompt = make_llm(model, prefix_cache=False), prompt_of(2048)
    samples = [[3 + at, *prompt_of(7, at)] for at in range(64)]
    given = [prompt + one for one in samples]
    if owner != "nobody":
        given = (llm if owner == "itself" else make_llm(model)).branch(prompt).fork(64)
        for branch, sample in zip(given, samples, strict=True):
            branch.append(sample)
    found, computed = cost(llm, given)
    # A fork of a branch that has never run computes the last token of that again.
    assert computed == 2048 + 64 * 8 + 63 * (owner == "itself")
    assert len(found.unique(dim=0)) == 64


@pytest.mark.grid("gemma2")
@pytest.mark.parametrize("name", ["llama2", "gemma2", "qwen3_next", "gpt2"])
def test_any_tree_costs_its_distinct_tokens(name):
    model = classifier(name, pad_token_id=None)
    options = {"block_size": 4, "max_batch_tokens": 7, "threads": 1, "prefix_cache": False}
    llm, tight = (LLM(model, num_blocks=count, **options) for count in (2048, 160))

    @settings(max_examples=10, deadline=None, database=None, derandomize=True)
    @given(st.lists(st.lists(st.integers(3, 4), min_size=1, max_size=9), min_size=1, max_size=9))
    def check(prompts):
        found, computed = cost(llm, prompts)
        assert computed == distinct(prompts)
        assert_close(found, torch.cat([tight.rewards([one]) for one in prompts]), 1e-5)
        assert llm.stats().blocks_used == 0
        check_pool(llm)

    with llm, tight:
        check()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_tree_need_not_fit_the_pool(make_llm, overlap):
    prompts = [prompt_of(21) + prompt_of(9, at % 3) + prompt_of(9, at) for at in range(12)]
    llm = make_llm(judge()[1], num_blocks=3, overlap=overlap)
    assert torch.equal(llm.rewards(prompts), make_llm(judge()[1]).rewards(prompts))


@pytest.mark.grid(3)
@pytest.mark.parametrize("own", [False, True], ids=["foreign", "own"])
@pytest.mark.parametrize("name", ["llama2", "gemma2", "qwen3_next"])
def test_a_search_pays_for_its_new_steps(make_llm, name, own):
    llm = make_llm(classifier(name))
    best = [(llm if own else make_llm()).branch(prompt_of(200))]
    for level in range(4):
        children = [child for branch in best for child in branch.fork(3)]
        for at, child in enumerate(children):
            child.append([3 + at, *prompt_of(49, level)])
        found, computed = cost(llm, children)
        # The prefix cache has whole blocks, so each fork computes a part of one again.
        assert computed <= 50 * len(children) + 16 * (1 + len(best)) + 200 * (level == 0)
        best = children[1::2][:2]
    llm.release_cache()
    assert torch.equal(found[:1], llm.rewards([children[0].token_ids]))


def test_a_foreign_branch_keeps_its_salt(make_llm):
    llm, policy, prompt = make_llm(judge()[1]), make_llm(), prompt_of(33)
    branches = [policy.branch(prompt, cache_salt=salt) for salt in ("a", "b", None, "a")]
    assert [cost(llm, one)[1] for one in branches] == [33, 33, 33, 1]
    assert cost(llm, llm.branch(prompt, cache_salt="b"))[1] == 1


def test_a_foreign_branch_needs_the_same_vocabulary(make_llm):
    from tokenizers import Tokenizer, models

    wider, extended = classifier(vocab_size=VOCAB + 8), tiny_tokenizer()
    extended.add_tokens(["<step>"])
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    llm, relative = make_llm(judge()[1]), make_llm(wider, tokenizer=extended)
    assert torch.equal(llm.rewards(relative.branch("abc")), llm.rewards("abc"))
    for branch, cause in [
        (relative.branch("a<step>"), "token 320 is '<step>' there, and None here"),
        (make_llm(wider, tokenizer=words).branch([0]), "another vocabulary: token 3 is None"),
        (make_llm(wider).branch([5]), "another vocabulary, of 328 tokens and not 320"),
        (relative.branch([VOCAB + 3]), "outside the vocabulary of 320"),
        (prompt_of(513), "context holds 512"),
    ]:
        with pytest.raises(ValueError, match=f"branch 1: .*{cause}"):
            llm.rewards(["abc", branch])
    assert llm.stats().blocks_used == 0


def test_each_kind_of_model_refuses_the_calls_of_the_other(make_llm):
    llm = make_llm(judge()[1])
    for call in [
        lambda: llm.generate("a"),
        lambda: llm.chat(CHAT),
        lambda: llm.stream("a"),
        lambda: llm.beam_search("a"),
        lambda: llm.vote("a", "a"),
        lambda: llm.extend(llm.branch("a"), SamplingParams()),
        lambda: llm.score("a", ["b"]),
        lambda: llm.logprobs("a", ["b"]),
        lambda: llm.next_logprobs("a"),
    ]:
        with pytest.raises(ValueError, match="has a classification head"):
            call()
    with pytest.raises(ValueError, match="has no classification head"):
        make_llm().rewards("a")


@pytest.mark.parametrize("running", ["keep", "abort"])
def test_a_read_is_of_one_version(make_llm, steps, running):
    (old, folder), new, prompts = judge(), classifier(seed=1), [prompt_of(40)]
    llm = make_llm(folder, max_batch_tokens=16)
    steps.hold()
    with ThreadPoolExecutor(2) as pool:
        read = pool.submit(llm.rewards, prompts)
        steps.await_held()
        update = pool.submit(llm.load_weights, new, running=running)
        wait_until(lambda: llm.client._thread.inbox)
        steps.release()
        assert_close(read.result(), rewards_under(old, prompts))
    assert update.result() == 1
    assert_close(llm.rewards(prompts), rewards_under(new, prompts))


def test_the_head_is_among_the_weights(make_llm, tmp_path, backend):
    (model, folder), path = judge(), tmp_path / "saved"
    llm, other = make_llm(folder, backend=backend), make_llm(model, backend=backend)
    llm.save(branch := llm.branch(prompt_of(40)), path)
    before = llm.rewards(branch)
    found, computed = cost(other, other.load(path))
    assert computed == 1
    assert_close(found, before, 1e-5)
    llm.load_weights({"score.weight": -model.score.weight})
    assert_close(llm.rewards(branch), -before, 1e-5)
    with pytest.raises(ValueError, match="other weights"):
        llm.load(path)
    llm.release_cache(weights=True)
    with pytest.raises(ValueError, match="released"):
        llm.rewards(branch)
    llm.load_weights(folder)
    assert_close(llm.rewards(branch), before, 1e-5)

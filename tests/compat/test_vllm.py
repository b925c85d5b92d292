"""vLLM's interface, against transformers and kvfork's own classes."""

import json
import math
import pickle
from dataclasses import asdict, replace

import pytest
from classifiers import judge, rewards_under
from families import saved
from loras import logprobs_under, with_lora
from tiny import (
    CONTEXT,
    EOS,
    VOCAB,
    check_pool,
    prompt_of,
    reference,
    reference_logits,
    save_tiny,
    tiny_tokenizer,
)
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import kvfork
from kvfork.compat.vllm import (
    LLM,
    BeamSearchParams,
    LoRARequest,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def make(tiny_model):
    made = []

    def make(model=tiny_model, **options):
        made.append(LLM(model=model, **{"num_blocks": 256, **options}))
        return made[-1]

    yield make
    for llm in made:
        check_pool(llm.engine)
        assert llm.engine.stats().blocks_used == 0
        llm.engine.close()


def assert_positions(model, before, tokens, positions, listed):
    rows = reference_logits(model, before, tokens).log_softmax(-1)
    for token, position, row in zip(tokens, positions, rows, strict=True):
        assert next(iter(position)) == token
        assert set(position) == {token, *row.topk(listed).indices.tolist()}
        for one, found in position.items():
            assert found.logprob == pytest.approx(row[one].item(), abs=1e-3)
            assert (row > row[one] + 1e-4).sum() < found.rank <= (row > row[one] - 1e-4).sum()


def test_defaults_and_grammars(make, make_llm):
    llm = make(gpu_memory_utilization=0.9, tensor_parallel_size=1, trust_remote_code=True)
    params = SamplingParams(n=2, seed=3, top_k=-1, ignore_eos=True)
    ids = llm.get_tokenizer().encode("abc")
    text, tokens = (
        llm.generate("abc", params)[0],
        llm.generate(TokensPrompt(prompt_token_ids=ids), params)[0],
    )
    own = kvfork.SamplingParams(n=2, seed=3, max_tokens=16, ignore_eos=True)
    [expected] = make_llm().generate("abc", own)
    assert (text.request_id, text.prompt, tokens.request_id, tokens.prompt) == (
        "0",
        "abc",
        "1",
        None,
    )
    assert (text.prompt_token_ids, text.prompt_logprobs, text.finished) == (ids, None, True)
    assert text.outputs == tokens.outputs
    for found, one in zip(text.outputs, expected.outputs, strict=True):
        assert (found.text, found.token_ids, found.finish_reason) == (
            one.text,
            one.token_ids,
            "length",
        )
        assert found.logprobs is found.cumulative_logprob is None
    assert json.loads(json.dumps(asdict(text)))["prompt"] == "abc"
    assert llm.generate([]) == []


@pytest.mark.parametrize("name", ["llama2", "qwen3_5"])
def test_logprobs_have_their_ranks(make, name):
    llm, prompt = make(saved(name)), prompt_of(70)
    params = SamplingParams(temperature=5, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    [result] = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    [output] = result.outputs
    assert_positions(saved(name), prompt, output.token_ids, output.logprobs, 2)
    drawn = [one[token] for token, one in zip(output.token_ids, output.logprobs, strict=True)]
    assert max(one.rank for one in drawn) > 64
    assert output.cumulative_logprob == pytest.approx(sum(one.logprob for one in drawn))
    assert drawn[0].decoded_token == llm.get_tokenizer().decode(output.token_ids[:1])
    assert result.prompt_logprobs[0] is None
    assert_positions(saved(name), prompt[:1], prompt[1:], result.prompt_logprobs[1:], 1)


def test_prompt_logprobs_cost_in_proportion(make):
    llm = make()
    llm.generate([prompt_of(400)], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert llm.engine.stats().tokens_computed < 3 * 400


def test_the_engines_seed_makes_runs_alike_and_calls_differ(make):
    def texts(llm):
        return [llm.generate("abc", SamplingParams())[0].outputs[0].token_ids for _ in range(2)]

    first, second = texts(make())
    assert [first, second] == texts(make()) != texts(make(seed=1))
    assert first != second


def test_with_no_params_the_generation_config_holds(make, tmp_path):
    model = save_tiny(tmp_path)
    config = {"do_sample": True, "top_k": 1, "max_new_tokens": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert make(model).get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=3)
    assert make(model, generation_config="vllm").get_default_sampling_params() == SamplingParams()
    assert len(make(model).generate("abc")[0].outputs[0].token_ids) == 3


def test_a_sample_stops_at_the_end_of_the_context(make):
    params = SamplingParams(max_tokens=10**6, ignore_eos=True)
    [output] = make().generate([prompt_of(CONTEXT - 5)], params)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (5, "length")
    with pytest.raises(ValueError, match="context holds"):
        make().generate([prompt_of(CONTEXT)], params)


def test_chat_a_grammar_and_sleep(make):
    llm = make(enable_sleep_mode=True)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    params = pickle.loads(pickle.dumps(params.clone()))
    params.n = 3
    llm.sleep(level=2)
    llm.wake_up()
    first, second = llm.chat([HI, HI], sampling_params=params, add_generation_prompt=False)
    assert first.prompt == llm.get_tokenizer().apply_chat_template(HI, tokenize=False)
    assert [one.text in ("yes", "no") for one in second.outputs] == [True] * 3


def test_bad_words(make):
    llm = make()
    x, y = llm.get_tokenizer().encode("xy", add_special_tokens=False)
    params = SamplingParams(allowed_token_ids=[x, y], logit_bias={x: 2}, max_tokens=60, seed=0)
    assert "xx" in llm.generate("abc", params)[0].outputs[0].text
    params.bad_words = ["xx"]
    assert "xx" not in llm.generate("abc", params)[0].outputs[0].text


def test_beams(make, make_llm, tiny_model):
    llm, prompt = make(), prompt_of(9)
    [found] = llm.beam_search([{"prompt_token_ids": prompt}], BeamSearchParams(3, 5))
    own = kvfork.BeamSearchParams(beam_width=3, max_tokens=5)
    expected = make_llm().beam_search([prompt], own)[0].outputs
    for beam, one in zip(found.sequences, expected, strict=True):
        assert (beam.tokens, beam.cum_logprob) == (prompt + one.token_ids, one.cumulative_logprob)
        assert beam.text == llm.get_tokenizer().decode(beam.tokens, skip_special_tokens=True)
        assert_positions(tiny_model, prompt, one.token_ids, beam.logprobs, 6)


@pytest.mark.slow
def test_lora_request(make, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("kvfork.compat.vllm.lora.MAX_LORAS", 2)
    llm, prompt = make(enable_lora=True, max_lora_rank=8), prompt_of(9)
    models = [with_lora(tiny_model, seed) for seed in range(3)]
    for seed, model in enumerate(models):
        model.save_pretrained(tmp_path / str(seed))
    requests = [LoRARequest("a", 1, str(tmp_path / str(seed))) for seed in range(3)]
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)

    def check(results, models):
        for result, model in zip(results, models, strict=True):
            tokens, [output] = prompt + result.outputs[0].token_ids, result.outputs
            positions = zip(tokens[1:], result.prompt_logprobs[1:] + output.logprobs, strict=True)
            found = [position[token].logprob for token, position in positions]
            assert found == pytest.approx(logprobs_under(model, tokens), abs=1e-3)

    results = llm.generate([prompt] * 3, params, lora_request=[*requests[:2], None])
    check(results, [*models[:2], reference(tiny_model)])
    assert [result.lora_request for result in results] == [*requests[:2], None]
    check(llm.generate([prompt], params, lora_request=requests[2]), models[2:])
    assert len(llm.engine.client.loras) == 2
    models[0].save_pretrained(tmp_path / "2")
    again = replace(requests[2], load_inplace=True)
    check(llm.generate([prompt], params, lora_request=again), models[:1])
    [[beam, _]] = (
        one.sequences for one in llm.beam_search([prompt], BeamSearchParams(2, 3), again)
    )
    expected = sum(logprobs_under(models[0], beam.tokens)[-3:])
    assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)


def test_routed_experts_are_an_array():
    llm = LLM(saved("qwen3_moe"), enable_return_routed_experts=True, num_blocks=64, threads=1)
    params = SamplingParams(max_tokens=4, ignore_eos=True, routed_experts_prompt_start=2)
    [result] = llm.generate([prompt_of(9)], params)
    assert result.outputs[0].routed_experts.shape == (9 - 2 + 3, 3, 3)


def test_what_would_change_a_result_is_refused_by_name(make):
    llm = make(hf_overrides={}, max_model_len=None, dtype="half")
    for name, refused in {
        "lora_request": lambda: llm.generate("a", lora_request=object()),
        "multi_modal_data": lambda: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}),
        "hf_overrides": lambda: make(hf_overrides={"rope_theta": 1}),
        "'awq'": lambda: make(quantization="awq"),
        "kv_cache_dtype": lambda: make(kv_cache_dtype="fp8"),
        "did you mean 'enforce_eager'": lambda: make(enforce_eagre=True),
        "thinking_token_budget": lambda: SamplingParams(thinking_token_budget=0),
        "did you mean 'temperature'": lambda: SamplingParams(temprature=1),
        "n must be 1": lambda: SamplingParams(n=2, temperature=0),
        "whitespace_pattern": lambda: StructuredOutputsParams(regex="a", whitespace_pattern=" "),
        "prompt 1: token id": lambda: llm.generate([[3], [VOCAB]]),
    }.items():
        with pytest.raises((ValueError, TypeError), match=name):
            refused()


def test_kvforks_own_classes_say_what_to_use(make_llm):
    llm = make_llm()
    [result] = llm.generate("a", kvfork.SamplingParams(max_tokens=1))
    for advice, refused in {
        "use top_logprobs": lambda: kvfork.SamplingParams(logprobs=5),
        "vLLM's -1": lambda: kvfork.SamplingParams(top_k=-1),
        "did you mean 'max_tokens'": lambda: kvfork.SamplingParams(max_token=5),
        "use kv_memory": lambda: kvfork.LLM(gpu_memory_utilization=0.5),
        "use params": lambda: llm.generate("a", sampling_params=None),
        "use progress": lambda: llm.chat(HI, use_tqdm=False),
        "vLLM's form": lambda: llm.generate([{"prompt_token_ids": [3]}]),
        "use llm.tokenizer": lambda: llm.get_tokenizer(),
        "in token_logprobs": lambda: result.outputs[0].logprobs,
        "did you mean 'block_size'": lambda: kvfork.plan(blocksize=3),
    }.items():
        with pytest.raises((ValueError, TypeError, AttributeError), match=advice):
            refused()


@pytest.mark.parametrize("top_k", [0, 12])
def test_min_p_comes_before_top_p(make, tiny_model, backend, top_k):
    llm, prompt = make(logprobs_mode="processed_logprobs", backend=backend), prompt_of(9)
    params = SamplingParams(min_p=0.1, top_p=0.8, top_k=top_k, logprobs=-1, max_tokens=1)
    [position] = llm.generate([prompt], params)[0].outputs[0].logprobs
    scores = reference_logits(tiny_model, prompt, [0])
    cuts = [MinPLogitsWarper(0.1), TopKLogitsWarper(top_k or VOCAB), TopPLogitsWarper(0.8)]
    kept, late = (LogitsProcessorList(one)(None, scores) for one in (cuts, cuts[1:] + cuts[:1]))
    assert set(position) == set(kept[0].isfinite().nonzero()[:, 0].tolist())
    assert top_k or len(position) < late.isfinite().sum()


def test_a_salt_keeps_caches_apart(make):
    llm, params = make(), SamplingParams(max_tokens=1, prompt_logprobs=0)
    for salt in "ab":
        prompt = {"prompt_token_ids": prompt_of(40), "cache_salt": salt}
        llm.generate(prompt, params)
        llm.beam_search([prompt], BeamSearchParams(2, 2))
    before = llm.engine.stats().prefix_hit_tokens
    for prompt, hits in ({}, 0), ({"cache_salt": "c"}, 0), ({"cache_salt": "a"}, 32):
        llm.generate(prompt | {"prompt_token_ids": prompt_of(40)}, SamplingParams())
        assert llm.engine.stats().prefix_hit_tokens == before + hits


def test_every_logprob_an_infinite_bias_and_the_text_of_an_eos(make):
    llm = make(max_logprobs=-1)
    [result] = llm.generate("ab", SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1))
    assert len(result.outputs[0].logprobs[0]) == len(result.prompt_logprobs[1]) == VOCAB
    only = {token: -math.inf for token in range(VOCAB) if token != EOS}
    for include, text in (True, "</s>"), (False, ""):
        params = SamplingParams(
            logit_bias=only, include_stop_str_in_output=include, skip_special_tokens=False
        )
        [output] = llm.generate("a", params)[0].outputs
        assert (output.token_ids, output.text, output.stop_reason) == ([EOS], text, None)
    with pytest.raises(ValueError, match="finite"):
        SamplingParams(logit_bias={1: math.nan})


def test_tokenization_kwargs(make):
    llm, text = make(), "The 12 Words"
    tokenizer = tiny_tokenizer()

    def tokens(prompt=text, **given):
        params = SamplingParams(max_tokens=1)
        return llm.generate(prompt, params, tokenization_kwargs=given)[0].prompt_token_ids

    tokenizer.truncation_side = "left"
    for given in {"add_special_tokens": False}, {"truncation": True, "max_length": 5}, {}:
        assert tokens(**given) == tokenizer.encode(text, **given)
    assert tokens(truncate_prompt_tokens=3, truncation_side="right") == tokens()[:3]
    assert tokens(truncate_prompt_tokens=3, truncation_side="left") == tokens()[-3:]
    assert tokens(do_lower_case=True) == tokenizer.encode(text.lower())
    assert len(tokens("x" * 20_000, truncate_prompt_tokens=-1)) == CONTEXT - 1
    with pytest.raises(TypeError, match="stride"):
        tokens(stride=1)


def test_json_with_no_whitespace(make):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 3, "maxItems": 3}
    space = dict.fromkeys(tiny_tokenizer().encode(" \n", add_special_tokens=False), 20)
    engine = {"structured_outputs_config": {"disable_any_whitespace": True, "backend": "guidance"}}
    for options, compact in ({}, False), ({}, True), (engine, False):
        grammar = StructuredOutputsParams(json=schema, disable_any_whitespace=compact)
        params = SamplingParams(structured_outputs=grammar, logit_bias=space)
        text = make(**options).generate("a", params)[0].outputs[0].text
        assert (text == "[1,1,1]") == bool(options or compact)


def test_classify(make):
    model, folder = judge()
    llm, prompt = make(model=folder, runner="pooling"), prompt_of(9)
    logits = rewards_under(model, [prompt, prompt[:4]])
    [whole] = llm.classify(TokensPrompt(prompt_token_ids=prompt))
    assert whole.outputs.probs == pytest.approx(logits[0].softmax(0).tolist(), abs=1e-3)
    raw, cut = PoolingParams(use_activation=False), {"truncate_prompt_tokens": 4}
    [short] = llm.classify([prompt], pooling_params=raw, tokenization_kwargs=cut)
    assert short.outputs.probs == pytest.approx(logits[1].tolist(), abs=1e-3)
    assert (short.prompt_token_ids, short.outputs.num_classes) == (prompt[:4], 3)
    for call, cause in [
        (lambda: llm.reward("a"), r"LLM\.reward"),
        (lambda: llm.generate("a"), "has a classification head"),
        (lambda: make(runner="pooling"), "runner='pooling'.* needs a model with a classification"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()

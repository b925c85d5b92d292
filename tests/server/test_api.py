import json
import math
from collections import defaultdict

import openai
import pytest
from pydantic import ValidationError
from tiny import CONTEXT, EOS, VOCAB, prompt_of, reference_logits, reference_logprobs
from transformers import LlamaTokenizer

from kvfork import SamplingParams
from kvfork.backends.runner import Runner, SamplerOutput
from kvfork.frontends.openai.protocol import CompletionBody

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of completions.

HI = [{"role": "user", "content": "hi"}]


def texts(result):
    return [output.text for output in result.outputs]


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({}, {}),
        ({"temperature": 0.5, "top_p": 0.8}, None),
        ({"top_k": 3, "min_p": 0.1}, None),
        ({"top_k": -1}, {}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"best_of": 7}, None),
        ({"best_of": 3}, {}),
        ({"stop": ["a", "b"]}, None),
        ({"stop": "a", "include_stop_str_in_output": True, "min_tokens": 2}, None),
        ({"presence_penalty": 2, "frequency_penalty": -2, "repetition_penalty": 1.5}, None),
        ({"logit_bias": {"70": 5}}, {"logit_bias": {70: 5}}),
        (
            {"logit_bias": {"1": 7}, "ignore_eos": False},
            {"logit_bias": {1: 7}, "ignore_eos": False},
        ),
        ({"stop": None, "logit_bias": None, "tools": [], "user": "me"}, {}),
    ],
)
def test_both_routes_give_the_librarys_samples(served, alone, fields, params):
    common = {"n": 3, "seed": 5, "max_tokens": 12, "ignore_eos": True}
    params = SamplingParams(**common | (fields if params is None else params))
    [expected] = alone.generate("abc", params)
    choices = served.complete("abc", **common | fields).choices
    assert [(c.index, c.text, c.finish_reason) for c in choices] == [
        (o.index, o.text, o.finish_reason) for o in expected.outputs
    ]
    choices = served.chat(**common | fields).choices
    assert [c.message.content for c in choices] == texts(alone.chat(HI, params)[0])
    assert {c.message.role for c in choices} == {"assistant"}


def test_a_choice_has_what_was_measured_and_may_be_pruned(served, alone):
    fields = {"seed": 5, "max_tokens": 9, "temperature": 0.5, "logprobs_mode": "both"}
    fields |= {"return_entropy": True, "min_confidence": 99, "confidence_window": 3}
    [output] = alone.chat(HI, SamplingParams(**fields, ignore_eos=True))[0].outputs
    [choice] = served.chat(**fields).choices
    for name in ("sampling_logprobs", "token_entropies", "confidence", "finish_reason"):
        assert getattr(choice, name) == getattr(output, name)
    chunks = [one.choices[0] for one in served.chat(**fields, stream=True)][1:]
    assert [x for one in chunks for x in one.token_entropies] == output.token_entropies
    assert chunks[-1].finish_reason == "pruned"
    assert "token_entropies" not in served.chat().choices[0].model_extra
    status, message = served.refusal("/v1/responses", {"input": "hi", "min_confidence": 1})
    assert (status, "min_confidence" in message) == (400, True)


def test_usage_counts_the_prompt_once_and_every_sample(served):
    prompt = prompt_of(40, seed=1)
    first, again = (served.complete(prompt, n=4, max_tokens=5).usage for _ in range(2))
    assert (first.prompt_tokens, first.completion_tokens, first.total_tokens) == (40, 20, 60)
    assert [u.prompt_tokens_details.cached_tokens for u in (first, again)] == [0, 32]
    assert served.complete(prompt, best_of=4, max_tokens=5).usage.completion_tokens == 20
    assert served.complete(prompt).usage.completion_tokens == 16
    assert served.chat(max_completion_tokens=3).usage.completion_tokens == 3
    assert served.chat(max_tokens=None).usage.total_tokens == CONTEXT


@pytest.mark.parametrize("prompts", [["ab", "cd"], [[5, 6], [7]], ["same", "same"]])
def test_two_prompts_streamed(served, alone, prompts):
    fields = {"n": 3, "seed": 1, "max_tokens": 20, "stop": ["ab", "c"], "ignore_eos": True}
    expected = [t for r in alone.generate(prompts, SamplingParams(**fields)) for t in texts(r)]
    whole = served.complete(prompts, **fields)
    assert [choice.text for choice in whole.choices] == expected
    *chunks, last = served.complete(
        prompts, stream=True, stream_options={"include_usage": True}, **fields
    )
    pieces = defaultdict(list)
    for chunk in chunks:
        assert chunk.usage is None
        pieces[chunk.choices[0].index] += chunk.choices
    assert sorted(pieces) == list(range(6))
    for index, choices in pieces.items():
        assert "".join(choice.text for choice in choices) == expected[index]
        reasons = [choice.finish_reason for choice in choices]
        assert reasons == [None] * (len(choices) - 1) + [whole.choices[index].finish_reason]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_the_clients_stream_helper_rebuilds_the_whole_answer(served):
    fields = {"n": 2, "seed": 3, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    whole = served.client.chat.completions.create(model="tiny", messages=HI, **fields)
    with served.client.chat.completions.stream(model="tiny", messages=HI, **fields) as stream:
        stream.until_done()
        rebuilt = stream.current_completion_snapshot
    for one, other in zip(whole.choices, rebuilt.choices, strict=True):
        assert (one.message.role, one.message.content) == ("assistant", other.message.content)
        assert one.logprobs.content == other.logprobs.content


def test_answers_meet_the_clients_own_models(served):
    types = openai.types
    for path, body, whole, chunk in (
        ("completions", {"prompt": "a", "logprobs": 1}, types.Completion, None),
        (
            "chat/completions",
            {"messages": HI, "logprobs": True, "max_tokens": 4},
            types.chat.ChatCompletion,
            types.chat.ChatCompletionChunk,
        ),
    ):
        assert whole.model_validate_json(served.fetch(f"/v1/{path}", body)[1]).model == "tiny"
        *events, done, _ = served.fetch(f"/v1/{path}", body | {"stream": True})[1].split("\n\n")
        assert done == "data: [DONE]"
        assert not chunk or all(chunk.model_validate_json(event[6:]).choices for event in events)


@pytest.mark.parametrize("top", [None, 0, 3])
def test_chat_logprobs(served, alone, tiny_model, top):
    [result] = alone.chat(HI, SamplingParams(seed=2, max_tokens=30, ignore_eos=True))
    prompt, tokens = result.prompt_token_ids, result.outputs[0].token_ids
    [choice] = served.chat(seed=2, max_tokens=30, logprobs=True, top_logprobs=top).choices
    entries = choice.logprobs.content
    expected = reference_logprobs(tiny_model, prompt, tokens)
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-3)
    best = reference_logits(tiny_model, prompt, tokens).log_softmax(-1).topk(top or 0).values
    for entry, row in zip(entries, best.tolist(), strict=True):
        assert [one.logprob for one in entry.top_logprobs] == pytest.approx(row, abs=1e-3)
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert spelled == alone.tokenizer.decode(tokens)
    assert served.chat().choices[0].logprobs is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("new", [0, 3])
def test_echo_scores_a_cached_prompt(served, tiny_model, stream, new):
    prompt = prompt_of(50, seed=2)
    served.complete(prompt, max_tokens=1)
    answer = served.complete(prompt, echo=True, logprobs=2, max_tokens=new, n=2, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    expected = reference_logprobs(tiny_model, prompt[:1], prompt[1:])
    for index in range(2):
        own = [choice.logprobs for choice in choices if choice.index == index]
        logprobs = [logprob for one in own for logprob in one.token_logprobs]
        assert (len(logprobs), logprobs[0], own[0].top_logprobs[0]) == (50 + new, None, None)
        assert logprobs[1:50] == pytest.approx(expected, abs=1e-3)
        for token, logprob, top in list(
            zip(own[0].tokens, own[0].token_logprobs, own[0].top_logprobs, strict=True)
        )[1:]:
            assert top[token] == logprob
            assert len(top) in (2, 3)


def test_echo_gives_the_text_and_its_offsets(served):
    [choice] = served.complete("é<end>ab!", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.finish_reason) == ("é<end>ab!", "length")
    assert choice.logprobs.tokens == ["<s>", r"bytes:\xc3", r"bytes:\xa9", "<end>", "ab", "!"]
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 6, 8]
    plain, echoed = (served.complete("xy", seed=0, echo=echo).choices[0] for echo in (False, True))
    assert echoed.text == "xy" + plain.text
    [choice] = served.complete([5], echo=True, logprobs=1, max_tokens=0).choices
    assert choice.logprobs.token_logprobs == [None]
    assert served.complete("xy", max_tokens=0).choices[0].text == ""


def giving(token, logprob, top, collect=Runner.collect):
    def instead(*arguments):
        tokens = [token or own for own in collect(*arguments).tokens]
        return SamplerOutput(
            tokens, [logprob] * len(tokens), [top] * len(tokens), [[]] * len(tokens)
        )

    return instead


def test_minus_infinity_is_valid_json(served, monkeypatch):
    monkeypatch.setattr(Runner, "collect", giving(None, -math.inf, {EOS: -math.inf}))
    for path, body in (
        ("completions", {"prompt": "ab", "logprobs": 1, "echo": True}),
        ("chat/completions", {"messages": HI, "logprobs": True, "top_logprobs": 1}),
    ):
        status, text = served.fetch(f"/v1/{path}", body | {"max_tokens": 2})
        assert (status, "-9999.0" in text) == (200, True)
        json.loads(text, parse_constant=pytest.fail)


def test_messages_as_clients_send_them(served, alone):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = [
        {"role": "developer", "content": "be brief"},
        {"role": "assistant", "content": "ok", "refusal": None, "tool_calls": None},
        {"role": "user", "content": parts, "name": "a"},
    ]
    plain = zip(["system", "assistant", "user"], ["be brief", "ok", "one\ntwo"], strict=True)
    options = {"chat_template_kwargs": {"greeting": "hey"}, "continue_final_message": True}
    [expected] = alone.chat(
        [{"role": role, "content": content} for role, content in plain],
        SamplingParams(seed=0, max_tokens=6, ignore_eos=True),
        **options,
    )
    answer = served.chat(sent, seed=0, response_format={"type": "text"}, **options)
    assert [answer.choices[0].message.content] == texts(expected)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "type 'custom'"),
        ({"tools": [{"type": "function", "function": {}}]}, "tool 0"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "function", "content": "1"}]}, "function messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": []}, "messages"),
        ({"messages": HI * 40_000}, "40000 messages"),
        ({"messages": [{"role": "user", "content": [{}] * 40_000}]}, "40000 messages and parts"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [[5], [VOCAB]]}, "prompt[1]"),
        ({"prompt": "a" * 100_000}, "100000 characters"),
        ({"prompt": [5] * 500, "max_tokens": 13}, "513"),
        ({"prompt": [5] * 400, "echo": True, "logprobs": 20, "n": 1000}, "echo would repeat"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 10**9}, "limit is 1024"),
        ({"n": "2"}, "n:"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"best_of": 2, "stream": True}, "best_of"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"temperature": math.nan}, "temperature"),
        ({"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"stop": [""]}, "stop[0]"),
    ],
)
def test_a_refusal_names_its_cause(served, fields, named):
    path, base = (
        ("completions", {}) if "prompt" in fields else ("chat/completions", {"messages": HI})
    )
    status, text = served.fetch(f"/v1/{path}", base | fields)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]
    assert error["param"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"\\ud800": 1}'])
def test_a_body_that_is_no_request(served, body):
    status, text = served.fetch("/v1/completions", body)
    assert (status, set(json.loads(text)["error"])) == (400, {"message", "type", "param", "code"})


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {f"x{i}": 1 for i in range(1000)}},
        {f"x{i}": 1 for i in range(1000)},
        {"stop": [1] * 50},
        {"prompt": [[0.5] * 1000] * 10},
    ],
)
def test_validation_does_not_list_every_fault(fields):
    with pytest.raises(ValidationError) as caught:
        CompletionBody.model_validate({"prompt": "a"} | fields)
    assert caught.value.error_count() <= 4  # One for each member of a union.


def test_models(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError, match="'tiny', not 'other'") as caught:
        served.client.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"
    status, text = served.fetch("/v1/embeddings", {})
    assert (status, json.loads(text)["error"]["code"]) == (404, "unknown_url")


def test_the_engines_template_and_context_are_the_servers(serve):
    served = serve({"chat_template": "{{ messages[0].content }}", "max_model_len": 9})
    assert served.chat().usage.prompt_tokens == 2
    assert served.client.models.retrieve("tiny").max_model_len == 9
    with pytest.raises(openai.BadRequestError, match=r"\b9\b"):
        served.chat(max_tokens=8)


def test_sentencepiece_offsets_and_tokens_spelled_alike(serve):
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words += ["▁", *"abcd", "▁b", "▁c"]
    vocab = {word: number for number, word in enumerate(words)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[("▁", "b"), ("▁", "c")], add_bos_token=True)
    served = serve({"tokenizer": tokenizer})
    for prompt in ("bad cab", tokenizer.encode("bad cab", add_special_tokens=False)):
        [choice] = served.complete(prompt, echo=True, logprobs=0, max_tokens=0).choices
        assert choice.logprobs.text_offset[-6:] == [0, 1, 2, 3, 5, 6]
    alike = [vocab["a"], vocab["<0x61>"]]
    fields = {"logprobs": 2, "max_tokens": 1}
    with pytest.MonkeyPatch.context() as patch:
        top = dict(zip(alike, (-1.0, -2.0), strict=True))
        patch.setattr(Runner, "collect", giving(alike[1], -2.0, top))
        [choice] = served.complete("b", **fields).choices
    assert choice.logprobs.top_logprobs == [{f"token_id:{alike[0]}": -1.0, "a": -2.0}]

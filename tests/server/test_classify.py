"""`/classify`, against transformers."""

import json

import pytest
import torch
from classifiers import LABELS, assert_close, classifier, judge, rewards_under
from tiny import CONTEXT, prompt_of, tiny_tokenizer

CHAT = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "de"}]


def probs_of(served, **body):
    return torch.tensor([one["probs"] for one in served.post("/classify", **body)["data"]])


def test_it_answers_as_vllm_does(serve):
    (model, folder), tokenizer, long = judge(), tiny_tokenizer(), "xyz " * 5000
    served, (one, two) = serve({"model": folder}), tokenizer(["abc", "x"])["input_ids"]
    answer = served.post("/classify", input=["abc", "x"], model="tiny", request_id="7")
    expected = rewards_under(model, [one, two]).softmax(1)
    assert_close(torch.tensor([item.pop("probs") for item in answer["data"]]), expected)
    labels = [LABELS[best] for best in expected.argmax(1)]
    assert answer.pop("created") > 0
    assert answer == {
        "id": "classify-7",
        "object": "list",
        "model": "tiny",
        "data": [{"index": at, "label": labels[at], "num_classes": 3} for at in range(2)],
        "usage": {"prompt_tokens": 5, "total_tokens": 5, "completion_tokens": 0},
    }
    whole = tokenizer.encode(long)
    for body, tokens in [
        ({"input": "abc"}, one),
        ({"input": one}, one),
        ({"input": [two]}, two),
        ({"input": "abc", "add_special_tokens": False}, one[1:]),
        ({"messages": CHAT}, tokenizer.apply_chat_template(CHAT)["input_ids"]),
        ({"messages": CHAT[:1]}, tokenizer.apply_chat_template(CHAT[:1])["input_ids"]),
        ({"input": long, "truncate_prompt_tokens": -1}, whole[:CONTEXT]),
        ({"input": long, "truncate_prompt_tokens": 5, "truncation_side": "left"}, whole[-5:]),
    ]:
        assert_close(probs_of(served, **body, use_activation=False), rewards_under(model, [tokens]))


@pytest.mark.grid("None")
@pytest.mark.parametrize("problem_type", [None, "regression", "multi_label_classification"])
def test_the_config_chooses_the_activation(serve, problem_type):
    labels = {"id2label": {0: "good"}} if problem_type is None else {}
    model = classifier(problem_type=problem_type, **labels)
    served = serve({"model": model, "tokenizer": tiny_tokenizer()})
    logits = rewards_under(model, [[5, 6]])
    expected = logits if problem_type == "regression" else logits.sigmoid()
    assert_close(probs_of(served, input=[5, 6]), expected)


def test_keys_scopes_and_refusals(serve, served):
    assert served.refusal("/classify", {"input": "a"})[1].startswith("model: the model has no cl")
    served = serve({"model": judge()[1]}, api_key=["a", "b"], max_prompts=2)

    def computed(key, **body):
        before, headers = served.llm.stats().tokens_computed, {"Authorization": f"Bearer {key}"}
        assert served.fetch("/classify", {"input": prompt_of(33), **body}, **headers)[0] == 200
        return served.llm.stats().tokens_computed - before

    assert [computed("a"), computed("b"), computed("a", user="u"), computed("a")] == [33, 33, 33, 1]
    assert served.refusal("/classify", {"input": "a"})[0] == 401
    for path, body, status, cause in [
        ("/classify", {}, 400, "either input or messages"),
        ("/classify", {"input": "a", "messages": CHAT}, 400, "either input or messages"),
        ("/classify", {"input": ["a", ""]}, 400, "input[1]: the prompt is empty"),
        ("/classify", {"input": [999]}, 400, "outside the vocabulary"),
        ("/classify", {"input": ["a"] * 3}, 400, "limit is 2"),
        ("/classify", {"input": prompt_of(513)}, 400, "maximum context length is 512"),
        ("/classify", {"input": "a", "truncate_prompt_tokens": 513}, 400, "from 1 to 512"),
        ("/classify", {"input": "a", "stream": True}, 400, "stream is not supported"),
        ("/classify", {"input": "a", "model": "other"}, 404, "not 'other'"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, 400, "/classify"),
        ("/v1/chat/completions", {"messages": CHAT}, 400, "/classify"),
        ("/v1/responses", {"input": "a"}, 400, "/classify"),
    ]:
        found, message = served.refusal(path, body, Authorization="Bearer a")
        assert cause in message
        assert found == status


def test_a_client_that_hangs_up_is_not_served_on(serve, steps):
    served = serve({"model": judge()[1], "max_batch_tokens": 16})
    steps.hold()
    connection = served.send("/classify", json.dumps({"input": prompt_of(400)}))
    steps.await_held()
    served.posting("cancel", connection.close)
    steps.release()
    assert served.await_metrics(requests_running=0, blocks_used=0)["tokens_computed_total"] == 16


@pytest.mark.slow
def test_a_request_names_a_lora_and_a_trainer_sends_a_head(serve):
    from peft import LoraConfig, get_peft_model

    served, prompts = serve({"model": judge()[1]}, admin=True), [[5, 6, 7], [5, 6, 8]]
    lora = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted, trained = get_peft_model(classifier(), lora).eval(), classifier(seed=1)
    served.llm.load_lora("a", adapted)
    found = probs_of(served, input=prompts, model="a", use_activation=False)
    assert_close(found, rewards_under(adapted, prompts))
    served.remote.load_weights(trained)
    assert_close(probs_of(served, input=prompts), rewards_under(trained, prompts).softmax(1))

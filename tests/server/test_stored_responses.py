"""A request that goes on from a response is a fork of it, within one scope and some limits."""

import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import openai
import pytest
from chat_apis import FLAT, KEY, events, reply_of, respond, whole
from families import CASES
from formats import HI, script
from tiny import save_tiny

from kvfork import SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of completions.

PATH = "/v1/responses"
SHORT = {"max_output_tokens": 5, "ignore_eos": True, "return_token_ids": True, "seed": 0}


def tokens_of(response):
    return response["prompt_token_ids"] + response["token_ids"]


def cached(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]


def status_of(served, response, method="GET", query="", **headers):
    connection = served.send("/health")
    connection.getresponse().read()
    connection.request(method, f"{PATH}/{response['id']}{query}", headers=headers or KEY)
    status = connection.getresponse().status
    connection.close()
    return status


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3"])
def test_sixteen_forks_compute_nothing_of_4000_tokens_again(serve, tmp_path, family, overlap):
    kind, settings = CASES.get(family, ("llama", {}))
    model = save_tiny(tmp_path, kind, **deepcopy(settings) | {"max_position_embeddings": 4200})
    served = serve({"model": model, "overlap": overlap, "merge": True, "speculate": not overlap})
    first = respond(served, "stuvwxy" * 570, **SHORT | {"max_output_tokens": 7})
    before, own = served.llm.stats().tokens_computed, tokens_of(first)
    assert len(own) > 4000

    def fork(number):
        return respond(served, f"{chr(97 + number)}?", previous_response_id=first["id"], **SHORT)

    with ThreadPoolExecutor(16) as pool:
        forks = list(pool.map(fork, range(16)))
    assert all(tokens_of(one)[: len(own)] == own for one in forks)
    # The first response's last token has not run, and now does once.
    assert sorted(map(cached, forks))[1] >= len(own)
    assert min(map(cached, forks)) >= len(own) - 1
    new = sum(len(tokens_of(one)) - len(own) - (not overlap) for one in forks)
    assert served.llm.stats().tokens_computed - before <= new + 1
    metrics = served.metrics()
    assert (metrics["blocks_used"], metrics["bytes_used"], metrics["states_used"]) == (0, 0, 0)
    assert (metrics["blocks_saved"], metrics["stored_responses"]) == (0, 17)
    params = {"seed": 0, "max_tokens": 5, "return_token_ids": True, "cache_salt": "afresh"}
    [choice] = served.complete(forks[0]["prompt_token_ids"], **params).choices
    assert choice.token_ids == forks[0]["token_ids"]


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_a_calls_result_follows_its_tokens(family_server, monkeypatch, name):
    served, asked = family_server(name), {"tools": FLAT, "instructions": "Be brief."}
    script(monkeypatch, served.llm.tokenizer, reply_of(name))
    first = respond(served, **asked, return_token_ids=True)
    call_id = first["output"][1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "rain"}
    script(monkeypatch, served.llm.tokenizer, reply_of(name, "Wet."))
    asked |= {"return_token_ids": True}
    forked = respond(served, [result], previous_response_id=first["id"], **asked)
    assert forked["prompt_token_ids"][: len(tokens_of(first)) - 1] == tokens_of(first)[:-1]
    assert cached(forked) >= len(tokens_of(first)) - 1
    sent = respond(served, [*HI, *first["output"], result], **asked)
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    del references[0]["type"]
    referred = respond(served, [*HI, *references, result], **asked)
    assert sent["prompt_token_ids"] == referred["prompt_token_ids"]
    assert served.llm.tokenizer.decode(forked["prompt_token_ids"]).endswith("rain<end>assistant:")


def test_instructions_and_tools_do_not_carry_over(family_server, monkeypatch):
    served, ids = family_server("qwen3"), {"return_token_ids": True}
    script(monkeypatch, served.llm.tokenizer, reply_of("qwen3", "Yes."))
    first = respond(served, instructions="Be brief.", tools=FLAT)
    history = [*HI, *first["output"], {"role": "user", "content": "more"}]
    for now in ({}, {"instructions": "Be long."}, {"tools": FLAT[:1]}):
        forked = respond(served, "more", previous_response_id=first["id"], **now, **ids)
        assert tokens_of(forked) == tokens_of(respond(served, history, **now, **ids))
    further = respond(served, "most", previous_response_id=forked["id"], **now, **ids)
    assert cached(further) >= len(tokens_of(forked)) - 1


def test_a_fork_has_the_adapter_and_the_weights_of_its_own_request(serve, trained, alone):
    served = serve()
    served.llm.load_lora("tuned", trained(r=2))
    first = respond(served, model="tuned", **SHORT)
    forked = respond(served, "more", previous_response_id=first["id"], **SHORT)
    params = SamplingParams(max_tokens=5, ignore_eos=True, seed=0)
    [result] = alone.generate([forked["prompt_token_ids"]], params)
    assert (cached(forked), forked["token_ids"]) == (0, result.outputs[0].token_ids)
    served.llm.load_weights(trained())
    assert cached(respond(served, "most", previous_response_id=forked["id"], **SHORT)) == 0


def test_getting_and_deleting(serve):
    served = serve()
    first, unstored = respond(served, **SHORT), respond(served, store=False, **SHORT)
    second = events(served, PATH, {"input": "a", "previous_response_id": first["id"], **SHORT})
    second = second[-1]["response"]
    for response in first, second:
        assert served.client.responses.retrieve(response["id"]).to_dict() == response
    served.client.responses.delete(first["id"])
    for gone in first, unstored:
        assert (status_of(served, gone), status_of(served, gone, "DELETE")) == (404, 404)
        with pytest.raises(openai.NotFoundError, match="is stored"):
            served.client.responses.create(input="a", previous_response_id=gone["id"])
    third = respond(served, "b", previous_response_id=second["id"], store=False, **SHORT)
    assert cached(third) >= len(tokens_of(second)) - 1
    served.client.responses.delete(second["id"])
    assert served.metrics()["stored_bytes"] == 0
    served.await_metrics(requests_running=0)
    assert served.llm.stats().blocks_used == 0


def test_no_id_works_from_another_scope(serve):
    served = serve(api_key=["key", "other"])
    senders = [({}, KEY), ({}, {"x-api-key": "other"})]
    senders += [({name: name}, KEY) for name in ("user", "safety_identifier", "cache_salt")]
    made = [whole(served, PATH, {"input": "hi", **SHORT, **body}, **key) for body, key in senders]
    for owner, response in enumerate(made):
        reference = {"type": "item_reference", "id": response["output"][0]["id"]}
        for sender, (body, key) in reversed(list(enumerate(senders))):
            expected = 200 if sender == owner else 404
            query = "?" + "&".join(f"{name}={value}" for name, value in body.items())
            for path in (PATH, f"{PATH}/input_tokens"):
                for going_on in ({"previous_response_id": response["id"]}, {"input": [reference]}):
                    asked = {"input": "a", **SHORT, **body, **going_on}
                    assert served.fetch(path, asked, **key)[0] == expected
            assert status_of(served, response, "GET", query, **key) == expected
            if sender != owner:
                assert status_of(served, response, "DELETE", query, **key) == 404
    assert status_of(served, made[0], **{"x-api-key": "key"}) == 200
    assert status_of(served, made[0], Authorization="Bearer wrong") == 401


@pytest.mark.parametrize("limit", [{"max_stored_responses": 4}, {"max_stored_size": "12KiB"}])
def test_a_full_store_takes_from_the_sender_who_has_most(serve, limit):
    served = serve(**limit)
    modest = whole(served, PATH, {"input": "hi", **SHORT}, Authorization="Bearer modest")
    flood = [respond(served, user=str(number), **SHORT) for number in range(12)]
    assert status_of(served, modest, Authorization="Bearer modest") == 200
    assert status_of(served, flood[0], query="?user=0") == 404
    assert status_of(served, flood[-1], query="?user=11") == 200
    metrics = served.metrics()
    assert metrics["stored_responses"] <= 5
    assert 0 < metrics["stored_bytes"] <= 12 << 10


def test_one_that_is_too_large_says_that_it_is_not_stored(serve):
    served = serve(max_stored_size=100)
    response = respond(served, **SHORT)
    assert (response["store"], status_of(served, response)) == (False, 404)


def test_an_old_one_goes_with_its_blocks(serve):
    served = serve(max_stored_age=0.05)
    response = respond(served, **SHORT)
    time.sleep(0.06)
    assert status_of(served, response) == 404
    respond(served, **SHORT)
    served.await_metrics(stored_responses=0)


def test_stored_responses_leave_half_of_the_pool_to_the_prefix_cache(serve):
    served = serve({"num_blocks": 64})
    made = [respond(served, chr(105 + number) * 60, **SHORT) for number in range(20)]
    assert served.llm.stats().blocks_used <= 32
    for prompt in "x" * 150, "y" * 150, "x" * 150:
        usage = served.complete(prompt, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == 144
    forked = respond(served, "a", previous_response_id=made[0]["id"], **SHORT)
    assert forked["prompt_token_ids"][: len(tokens_of(made[0]))] == tokens_of(made[0])

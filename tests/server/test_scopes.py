"""One client's guesses at another's prompt find nothing."""

import http.client
import json
from contextlib import closing

import pytest
from tiny import prompt_of

CHAT = {"messages": [{"role": "user", "content": "my secret is " * 3}]}


def cached(served, body=None, address="127.0.0.1", **headers):
    body = {"max_tokens": 1, **(body or {})}
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = body if "messages" in body else {"prompt": prompt_of(40), **body}
    connection = http.client.HTTPConnection("127.0.0.1", served.port, 60, (address, 0))
    with closing(connection):
        connection.request(
            "POST", path, json.dumps(body), {"Content-Type": "application/json", **headers}
        )
        return json.load(connection.getresponse())["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]


OTHERS = [
    {"Authorization": "Bearer a"},
    {"Authorization": "Bearer b"},
    {"Authorization": "Basic YQ=="},
    {"address": "127.0.0.2"},
    {"X-Forwarded-For": "127.0.0.2"},
    {"body": {"user": "a"}},
    {"body": {"user": "b"}},
    {"body": {"safety_identifier": "c"}},
    {"body": {"user": "a", "safety_identifier": "c"}},
    {"body": {"cache_salt": "a"}},
    {"body": {"cache_salt": "a", "user": "a"}},
    {"body": CHAT},
    {"body": CHAT | {"safety_identifier": "a"}},
    {"body": CHAT | {"cache_salt": "a"}},
]


def test_each_part_of_a_scope_keeps_caches_apart(serve):
    served = serve()
    assert not any(cached(served, **sender) for sender in [{}, *OTHERS])
    assert all(cached(served, **sender) for sender in [{}, *OTHERS])


def test_a_scored_prompt_stays_in_its_scope_too(serve):
    served, scored = serve(), {"echo": True, "logprobs": 0, "max_tokens": 0}
    cached(served, scored | {"user": "a"})
    assert [cached(served, {"user": user}) for user in "ba"] == [0, 32]


def test_with_keys_each_is_a_scope_from_any_address(serve):
    served = serve(api_key=["a", "b"])
    senders = ("a", "127.0.0.1"), ("b", "127.0.0.1"), ("a", "127.0.0.2")
    found = [cached(served, address=at, Authorization=f"Bearer {key}") for key, at in senders]
    assert found == [0, 0, 32]
    assert served.fetch("/v1/models", Authorization="Bearer ab")[0] == 401


def test_a_shared_cache_leaves_only_the_salt(serve):
    served = serve(shared_cache=True)
    cached(served)
    found = [bool(cached(served, **sender)) for sender in OTHERS[:11]]
    assert found == [True] * 9 + [False, True]


def test_a_compiled_grammar_is_not_shared_either(serve):
    served = serve()
    for user in "aab":
        cached(served, {"user": user, "structured_outputs": {"regex": "secret"}})
    assert len(served.llm.client.limits.compiler._kept) == 2


@pytest.mark.parametrize("regex", ["b", "ab"])
def test_a_grammar_that_no_allowed_token_fits_is_the_clients_fault(served, regex):
    allowed = served.llm.tokenizer.encode("a", add_special_tokens=False)
    body = {
        "prompt": "x",
        "structured_outputs": {"regex": f"{regex}?b"},
        "allowed_token_ids": allowed,
    }
    status, text = served.fetch("/v1/completions", body)
    assert (status, "allowed_token_ids" in text) == (400, True)
    assert "invalid_request_error" in served.fetch("/v1/completions", body | {"stream": True})[1]

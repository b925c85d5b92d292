"""The fields that trainers ask for. TRL's own client reads the answers where it can."""

import asyncio
import base64
import io
import json
import re

import numpy as np
import pytest
import torch
from tiny import prompt_of, reference_logits, save_tiny

from kvfork import SamplingParams
from kvfork.frontends.cli import main

PROMPT = prompt_of(20)
GENERATE = "/inference/v1/generate"
PROCESSED = {"logprobs_mode": "processed_logprobs"}


@pytest.fixture
def trl_client(monkeypatch):
    from trl.generation import vllm_client

    # As with vLLM 0.35 installed, of which the requests need nothing.
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    for name in ("_HAS_GENERATE_LOGPROBS", "_HAS_RESET_PREFIX_CACHE_SUCCESS"):
        monkeypatch.setattr(vllm_client, name, True)
    return lambda served: vllm_client.VLLMClient(f"http://127.0.0.1:{served.port}")


def events(text):
    return [json.loads(one) for one in re.findall(r"^data: (\{.*)$", text, re.M)]


def test_trl_reads_completions_and_chats(served, alone, trl_client):
    client, given = trl_client(served), {"n": 2, "max_tokens": 4, "logprobs": 2}
    params = SamplingParams(n=2, max_tokens=4, top_logprobs=2, seed=5)
    messages = [{"role": "user", "content": "hi"}]
    for got, [result] in (
        (
            client.generate([PROMPT], **given, generation_kwargs={"seed": 5}),
            alone.generate([PROMPT], params),
        ),
        (
            client.chat([messages], **given, generation_kwargs={"seed": 5}),
            alone.chat(messages, params),
        ),
    ):
        assert got["prompt_ids"] == [result.prompt_token_ids]
        assert got["completion_ids"] == [output.token_ids for output in result.outputs]
        for output, ids, values in zip(
            result.outputs, got["logprob_token_ids"], got["logprobs"], strict=True
        ):
            drawn = zip(output.top_logprobs, output.token_ids, output.token_logprobs, strict=True)
            assert [*map(dict, map(zip, ids, values))] == [top | {t: p} for top, t, p in drawn]


def test_trl_reads_a_teachers_logprobs(serve, trl_client, tiny_model):
    got = trl_client(serve(max_logprobs=100)).get_sequence_logprobs([PROMPT], [5], temperature=0.5)
    rows = reference_logits(tiny_model, PROMPT[:5], PROMPT[5:]).log_softmax(-1)
    actual = rows.gather(1, torch.tensor(PROMPT[5:])[:, None])
    for name, expected in (("logprobs", rows.topk(100).values), ("actual_logprobs", actual)):
        torch.testing.assert_close(torch.tensor(got[name][0]), expected, atol=1e-3, rtol=0)
    assert [ids[0] for ids in got["logprob_token_ids"][0]] == rows.argmax(1).tolist()


def test_trl_replays_a_sample_from_its_masks(serve, trl_client, tiny_model):
    served = serve(**PROCESSED, return_sampling_mask=True)
    cuts = {"temperature": 0.7, "top_k": 30, "top_p": 0.8, "generation_kwargs": {"seed": 1}}
    got = trl_client(served).generate([PROMPT], n=2, **cuts, return_sampling_mask=True)
    for tokens, masks, logprobs in zip(
        got["completion_ids"], got["sampling_mask"], got["logprobs"], strict=True
    ):
        rows = reference_logits(tiny_model, PROMPT, tokens) / 0.7
        for row, token, mask, [logprob] in zip(rows, tokens, masks, logprobs, strict=True):
            assert len(mask) < 30
            assert logprob == pytest.approx(float(row[token] - row[mask].logsumexp(0)), abs=1e-3)
    status, message = served.refusal(GENERATE, {"token_ids": PROMPT, "sampling_params": {}})
    assert (status, message) == (400, "a sampling mask needs a top_k from 1 to 960")


def test_trl_hears_that_there_is_no_nccl(serve, trl_client):
    client = trl_client(serve(admin=True))
    client.reset_prefix_cache()
    assert client.get_world_size() == 1
    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        client.init_communicator()
    with pytest.raises(Exception, match=r"400.*/start_weight_update is part of vLLM's NCCL"):
        client._start_weight_update()


def test_prompt_logprobs_beside_an_echo_and_in_a_chat(served, tiny_model):
    asked = {"max_tokens": 1, "prompt_logprobs": 3}
    [choice] = served.post("/v1/completions", prompt=PROMPT, echo=True, logprobs=1, **asked)[
        "choices"
    ]
    first, *rows = choice["prompt_logprobs"]
    assert first is None
    scores = [row[str(token)]["logprob"] for row, token in zip(rows, PROMPT[1:], strict=True)]
    assert scores == choice["logprobs"]["token_logprobs"][1:-1]
    assert max(map(len, choice["logprobs"]["top_logprobs"][1:])) == 2
    assert {tuple(sorted(one["rank"] for one in row.values())[:3]) for row in rows} == {(1, 2, 3)}
    logits = reference_logits(tiny_model, PROMPT[:1], PROMPT[1:])
    for row, own in zip(rows, logits, strict=True):
        assert all(one["rank"] == (own >= own[int(token)]).sum() for token, one in row.items())

    [plain] = served.post("/v1/completions", prompt=PROMPT, logprobs=1, **asked)["choices"]
    assert len(plain["logprobs"]["tokens"]) == 1

    chat = served.post("/v1/chat/completions", messages=[{"role": "user", "content": "a"}], **asked)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_generate_gives_the_same_whole_and_streamed(served, alone):
    params = {"seed": 3, "max_tokens": 5, "ignore_eos": True}
    body = {"token_ids": PROMPT, "sampling_params": params | {"logprobs": 1}, "request_id": "x"}
    [output] = alone.generate([PROMPT], SamplingParams(**params))[0].outputs
    answer = served.post(GENERATE, **body, return_token_ids=True)
    assert (answer["request_id"], answer["prompt_token_ids"]) == ("generate-tokens-x", PROMPT)
    streamed = events(served.fetch(GENERATE, body | {"stream": True})[1])
    for choices in (answer["choices"], [chunk["choices"][0] for chunk in streamed]):
        entries = [entry for one in choices for entry in one["logprobs"]["content"]]
        assert [token for one in choices for token in one["token_ids"]] == output.token_ids
        assert [entry["logprob"] for entry in entries] == output.token_logprobs
        assert choices[-1]["weight_versions"] == [{"version": "0", "start": 0, "end": 5}]


def test_generate_with_no_max_tokens_fills_the_context(served):
    answer = served.post(GENERATE, token_ids=prompt_of(490), sampling_params={"ignore_eos": True})
    assert answer["usage"]["total_tokens"] == 512


def test_routed_experts_are_the_librarys(serve, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = save_tiny(tmp_path, "qwen3_moe", **experts)
    served = serve({"model": model}, enable_return_routed_experts=True)
    fields = {"seed": 1, "max_tokens": 4, "ignore_eos": True, "routed_experts_prompt_start": 3}
    params = SamplingParams(**fields, return_routed_experts=True)
    [output] = asyncio.run(served.llm.generate([PROMPT], params))[0].outputs
    body = {"prompt": PROMPT, **fields}
    for answer in (
        served.post("/v1/completions", **body),
        events(served.fetch("/v1/completions", body | {"stream": True})[1])[-1],
        served.post(GENERATE, token_ids=PROMPT, sampling_params=fields),
    ):
        array = np.load(io.BytesIO(base64.b64decode(answer["choices"][0]["routed_experts"])))
        assert (array.dtype, len(array), array.tolist()) == (np.uint8, 20, output.routed_experts)
    unasked = served.post("/v1/completions", **body, return_routed_experts=False)
    assert "routed_experts" not in unasked["choices"][0]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/completions", {"prompt_logprobs": 21}, "prompt_logprobs is 21.*--max-logprobs"),
        ("/v1/completions", {"prompt_logprobs": 0, "stream": True}, "cannot be streamed"),
        ("/v1/completions", {"prompt_logprobs": 20, "n": 1000}, "prompt_logprobs would repeat"),
        ("/v1/completions", {"return_routed_experts": True}, "return_routed_experts"),
        (GENERATE, {"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words is not"),
        (GENERATE, {"features": {"mm_hashes": {}}}, "features is not supported"),
        (GENERATE, {"output_mode": "derender"}, "output_mode"),
        (GENERATE, {"token_ids": [9999]}, "token_ids: "),
    ],
)
def test_a_refusal_names_its_cause(served, path, fields, cause):
    body = {"token_ids": [3], "sampling_params": {}} if path == GENERATE else {"prompt": [3] * 300}
    status, message = served.refusal(path, body | fields)
    assert status == 400
    assert re.search(cause, message)


def test_a_batch_file_gets_the_servers_choices(served, tiny_model, tmp_path):
    body = {"prompt": PROMPT, "seed": 1, "max_tokens": 3, "logprobs": 1, "prompt_logprobs": 1}
    body |= {"return_tokens_as_token_ids": True, "return_weight_versions": True}
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    flags = ["--model", tiny_model, "--num-blocks=16", "--threads=1", "--output-format=openai"]
    flags += ["--max-tokens=4"]
    assert main(["batch", str(source), str(target), *flags]) == 0
    choices = json.loads(target.read_text())["response"]["body"]["choices"]
    assert choices == served.post("/v1/completions", **body)["choices"]
    assert choices[0]["logprobs"]["tokens"][0].startswith("token_id:")


def test_metrics_have_the_series_that_trl_sizes_its_rollouts_by(served):
    text = served.fetch("/metrics")[1]
    assert re.search(r'^vllm:cache_config_info\{kv_cache_size_tokens="32768"', text, re.M)
    names = re.findall(r"^vllm:(\w+)\{model_name=.*\} \S+", text, re.M)
    assert set(names) == {
        "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting",
        "num_preemptions_total",
    }  # fmt: skip

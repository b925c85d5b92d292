"""Seeded calls, each of which returns what it drew as plain data."""

from dataclasses import asdict

from kvfork import BeamSearchParams, SamplingParams, StructuredOutputsParams

PROMPT = "the rain in spain stays in the plain, and then"
QUESTION = [{"role": "user", "content": "is 91 prime?"}]


def plain(results):
    """Without `memory`, which depends on the pool."""
    return [
        {"prompt_token_ids": result.prompt_token_ids, "outputs": list(map(asdict, result.outputs))}
        for result in results
    ]


def drawn(llm, prompts, **fields):
    return plain(llm.generate(prompts, SamplingParams(**{"max_tokens": 12} | fields)))


def seeds(llm):
    return [drawn(llm, PROMPT, n=3, seed=seed) for seed in (0, 1, -7, 2**70)]


def greedy(llm):
    return drawn(llm, [[0, 5, 9, 30], PROMPT], temperature=0, top_logprobs=2, max_tokens=6)


def penalties(llm):
    fields = {"repetition_penalty": 1.4, "presence_penalty": 0.6, "frequency_penalty": 0.5}
    return drawn(llm, PROMPT, n=3, seed=2, max_tokens=24, logit_bias={7: 3.0}, **fields)


def cut_offs(llm):
    fields = {"seed": 3, "n": 2, "temperature": 0.7, "logprobs_mode": "sampling"}
    cuts = [{"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}]
    return [drawn(llm, PROMPT, **fields, **cut) for cut in cuts]


def stops(llm):
    fields = {"stop": ["n", "a"], "stop_token_ids": [30], "min_tokens": 3, "logit_bias": {1: 2.0}}
    return drawn(llm, PROMPT, n=6, seed=4, **fields)


def best_of(llm):
    return drawn(llm, PROMPT, n=2, best_of=5, seed=5)


def equal_prompts(llm):
    return drawn(llm, ["one", "two", "one", "one"], n=2, seed=6, max_tokens=6)


def chat(llm):
    return plain(llm.chat(QUESTION, SamplingParams(n=2, seed=7, max_tokens=12)))


def stream(llm):
    """Each sample's deltas joined, since how they are cut and interleaved is not promised."""
    samples = [{"text": "", "token_ids": [], "token_logprobs": []} for _ in range(3)]
    for delta in llm.stream(PROMPT, SamplingParams(n=3, seed=8, max_tokens=12, stop=["th"])):
        sample = samples[delta.index]
        for name in "text", "token_ids", "token_logprobs":
            sample[name] += getattr(delta, name)
        sample["finish_reason"] = delta.finish_reason
    return samples


def branches(llm):
    params = SamplingParams(seed=9, max_tokens=5, ignore_eos=True)
    root = llm.branch(QUESTION)
    kids = root.fork(3)
    outputs = llm.extend(kids, params)
    kids[0].append(" then,")
    kids[1].rewind(3)
    kids[2].append_messages([{"role": "user", "content": "why?"}])
    tree = [root, *kids, *kids[0].fork(2), *root.fork(), llm.branch(QUESTION)]
    outputs += llm.extend(tree, params)
    outputs += llm.extend(tree[1], SamplingParams(seed=9, max_tokens=5, repetition_penalty=1.5))
    names = "token_ids", "token_logprobs", "text", "completion_text", "finished"
    return {
        "outputs": [asdict(output) for output in outputs],
        "branches": [{name: getattr(branch, name) for name in names} for branch in tree],
        "score": llm.score(kids, [" yes", " no"]),
        "logprobs": llm.logprobs(kids[:2], ["an", [3, 4, 5]], temperature=0.5),
    }


def beams(llm):
    searches = [
        BeamSearchParams(beam_width=3, max_tokens=8),
        BeamSearchParams(max_tokens=10, length_penalty=0.5, stop_token_ids=[4, 9, 20, 33]),
    ]
    return plain(llm.beam_search([PROMPT, "one"], searches))


def shapes(llm):
    given = {"regex": "[a-z]{3} [0-9]+"}, {"choice": ["then", "than", "in"]}
    return [
        drawn(llm, PROMPT, n=3, seed=10, structured_outputs=StructuredOutputsParams(**one))
        for one in given
    ]


def votes(llm):
    params = SamplingParams(n=12, seed=11, max_tokens=4, top_k=2)
    [vote] = llm.vote(PROMPT, lambda output: output.token_ids[0], params)
    return {"answer": vote.answer, "confidence": vote.confidence, "result": plain([vote.result])}


def reads(llm):
    with llm.branch(PROMPT) as root:
        return [llm.next_logprobs(root).tolist(), llm.hidden_states(root).tolist()]


LATER_DRAWS = {draw.__name__: draw for draw in (shapes, votes, reads)}  # d6d826a had none of these.
DRAWS = LATER_DRAWS | {
    draw.__name__: draw
    for draw in (
        seeds, greedy, penalties, cut_offs, stops, best_of, equal_prompts, chat, stream, branches,
        beams,
    )
}  # fmt: skip

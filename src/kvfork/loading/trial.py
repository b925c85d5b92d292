"""A quick check of one backend against another, on the model that is being loaded."""

import random
from dataclasses import replace
from statistics import quantiles

from kvfork.backends.layout import CacheShape
from kvfork.backends.runner import Runner
from kvfork.engine.call import Call
from kvfork.engine.engine import Engine
from kvfork.engine.job import Job
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.jobs.score import ScoreJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.params import SamplingParams
from kvfork.sampling.seeds import Numbering
from kvfork.structured.compiler import GrammarCompiler
from kvfork.text.tokenizer import Tokenizer

# They fork inside a block, and decode for long enough that a step runs ahead.
PROMPT_TOKENS = 21
PARAMS = SamplingParams(n=3, max_tokens=6, top_k=4, top_p=0.99, seed=0)
_LISTED = 32  # A token that was drawn must be among these of the other backend's.
_TOLERANCES = {2: 0.3, 4: 5e-3}  # By the bytes of the dtype.


def pool_for_trial(block: CacheShape) -> CacheShape:
    blocks = PARAMS.n * (2 + (PROMPT_TOKENS + 6) // block.block_size)
    return replace(block, num_blocks=blocks + block.bytes.blocks_for_states(PARAMS.n + 1))


def check_against(tried: Runner, trusted: Runner, vocab: int) -> None:
    """One draws samples, and the other scores them. It raises if they disagree."""
    prompt = TokenPrompt.of(random.Random(0).choices(range(vocab), k=PROMPT_TOKENS))
    tokenizer, length = Tokenizer(None, vocab), 2 * PROMPT_TOKENS
    limits = Limits(tokenizer, frozenset(), length, length, int, GrammarCompiler(tokenizer))
    samples = SampleJob(limits, prompt, limits.resolve(PARAMS), Numbering())
    _run(tried, samples)
    outputs = samples.result().outputs
    tokens = [output.token_ids for output in outputs]
    scores = ScoreJob(prompt, tokens, top_logprobs=min(_LISTED, vocab))
    _run(trusted, scores)
    found = [logprob for output in outputs for logprob in output.token_logprobs]
    scored = [token for some in scores.scores for token in some]
    errors = [
        abs(logprob - expected) if token in top else 100.0
        for logprob, (token, expected, top) in zip(found, scored, strict=True)
    ]
    # A quantile, since rounding may send a token to another expert.
    if not (error := quantiles(errors)[2]) <= _TOLERANCES[tried.backend.shape.dtype.itemsize]:
        raise ValueError(
            f"their logprobs are {error:.2g} from the {trusted.backend.name} backend's"
        )


def _run(runner: Runner, job: Job) -> None:
    engine, call = Engine(runner, 512), Call([job])
    engine.submit(call)
    while not call.over():
        engine.step()

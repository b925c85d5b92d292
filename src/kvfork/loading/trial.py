"""Quick checks of a backend on the model that is being loaded: its logprobs, and its bits."""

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
from kvfork.outputs import Output
from kvfork.params import SamplingParams
from kvfork.sampling.seeds import Numbering
from kvfork.structured.compiler import GrammarCompiler
from kvfork.text.tokenizer import Tokenizer

# They fork inside a block, and decode for long enough that a step runs ahead.
PROMPT_TOKENS, NEW_TOKENS = 21, 6
PARAMS = SamplingParams(n=3, max_tokens=NEW_TOKENS, top_k=4, top_p=0.99, seed=0)
LONG_PROMPT_TOKENS = 601  # The fork is inside the second span of keys.
_LISTED = 32  # A token that was drawn must be among these of the other backend's.
_TOLERANCES = {1: 1.0, 2: 0.3, 4: 5e-3}  # By the bytes of the activations.
_STEP_TOKENS = 1024


def pool_for_trial(block: CacheShape) -> CacheShape:
    size = block.block_size
    blocks = LONG_PROMPT_TOKENS // size + PARAMS.n * (2 + NEW_TOKENS // size)
    return replace(block, num_blocks=blocks + block.bytes.blocks_for_states(PARAMS.n + 1))


def check_against(tried: Runner, trusted: Runner, vocab: int, fp8: bool = False) -> None:
    """One draws samples, and the other scores them. It raises if they disagree.

    With `fp8`, the one that is tried may round its activations to that.
    """
    prompt = _prompt(PROMPT_TOKENS, vocab)
    outputs = _draw(tried, prompt, PARAMS, vocab)
    tokens = [output.token_ids for output in outputs]
    scores = ScoreJob(prompt, tokens, top_logprobs=min(_LISTED, vocab))
    _run(trusted, scores)
    found = [logprob for output in outputs for logprob in output.token_logprobs]
    scored = [token for some in scores.scores for token in some]
    errors = [
        abs(logprob - expected) if token in top else 100.0
        for logprob, (token, expected, top) in zip(found, scored, strict=True)
    ]
    # In an int8 cache, the least difference changes a code, and that changes many in later layers.
    shape = tried.backend.shape
    tolerance = _TOLERANCES[1 if fp8 else 2 if shape.quantised else shape.dtype.itemsize]
    # A quantile, since rounding may send a token to another expert.
    if not (error := quantiles(errors)[2]) <= tolerance:
        raise ValueError(
            f"their logprobs are {error:.2g} from the {trusted.backend.name} backend's"
        )


def check_bits(tried: Runner, vocab: int) -> None:
    """It raises unless a sample is the same among others, alone, and scored like a prompt.

    The prompt runs in wide tiles, and decoding in narrow ones.
    """
    prompt = _prompt(LONG_PROMPT_TOKENS, vocab)
    first, *_, last = _draw(tried, prompt, PARAMS, vocab)
    if _draw(tried, prompt, replace(PARAMS, n=1), vocab) != [first]:
        raise ValueError("a sample's bits depend on the others in its batch")
    _run(tried, scores := ScoreJob(prompt, [last.token_ids]))
    if [logprob for _, logprob, _ in scores.scores[0]] != last.token_logprobs:
        raise ValueError("a token's bits depend on whether its context was decoded or prefilled")


def _prompt(length: int, vocab: int) -> TokenPrompt:
    return TokenPrompt.of(random.Random(0).choices(range(vocab), k=length))


def _draw(runner: Runner, prompt: TokenPrompt, params: SamplingParams, vocab: int) -> list[Output]:
    tokenizer, length = Tokenizer(None, vocab), 2 * LONG_PROMPT_TOKENS
    limits = Limits(tokenizer, frozenset(), length, length, int, GrammarCompiler(tokenizer))
    _run(runner, samples := SampleJob(limits, prompt, limits.resolve(params), Numbering()))
    return samples.result().outputs


def _run(runner: Runner, job: Job) -> None:
    engine, call = Engine(runner, _STEP_TOKENS), Call([job])
    engine.submit(call)
    while not call.over():
        engine.step()

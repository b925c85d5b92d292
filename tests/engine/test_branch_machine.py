"""Random trees in a small pool, against each branch run alone in transformers."""

import functools
from itertools import cycle

import pytest
from families import DISTINCT, saved
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tiny import check_pool, reference_logprobs

from kvfork import SamplingParams

LONGEST = 64
TOKENS = st.lists(st.sampled_from([5, 6]), min_size=1, max_size=20)  # Few, for cache hits.
INDEX = st.integers(0, 99)
expected = functools.cache(reference_logprobs)  # Siblings and examples often ask for the same.


class Trees(RuleBasedStateMachine):
    def __init__(self, make_llm, model):
        super().__init__()
        self.make_llm, self.model, self.llm, self.tokens = make_llm, model, None, {}

    def pick(self, index):
        return list(self.tokens)[index % len(self.tokens)]

    def agree(self, before, tokens, logprobs):
        assert logprobs == pytest.approx(expected(self.model, (*before,), (*tokens,)), abs=1e-3)

    @initialize(
        tokens=TOKENS, cache=st.booleans(), budget=st.sampled_from([7, 512]), merge=st.booleans()
    )
    def start(self, tokens, cache, budget, merge):
        self.llm = self.make_llm(prefix_cache=cache, max_batch_tokens=budget, merge=merge)
        self.root(tokens)

    @rule(tokens=TOKENS)
    def root(self, tokens):
        self.tokens[self.llm.branch(tokens)] = tokens

    @rule(index=INDEX, n=st.integers(1, 3))
    def fork(self, index, n):
        parent = self.pick(index)
        self.tokens.update(dict.fromkeys(parent.fork(n), self.tokens[parent]))

    @rule(index=INDEX, tokens=TOKENS)
    def append(self, index, tokens):
        branch = self.pick(index)
        tokens = tokens[: LONGEST - len(self.tokens[branch])]
        branch.append(tokens)
        self.tokens[branch] = self.tokens[branch] + tokens

    @rule(index=INDEX, keep=INDEX)
    def rewind(self, index, keep):
        branch = self.pick(index)
        tokens = self.tokens[branch]
        self.tokens[branch] = tokens[: keep % len(tokens) + 1]
        branch.rewind(len(tokens) - len(self.tokens[branch]))

    @rule(indices=st.lists(INDEX, min_size=1, max_size=5), new=st.integers(1, 18))
    def extend(self, indices, new):
        branches = dict.fromkeys(map(self.pick, indices))
        branches = [b for b in branches if len(self.tokens[b]) + new <= LONGEST]
        # Siblings often draw alike, so that they merge.
        params = SamplingParams(max_tokens=new, seed=0, ignore_eos=True, logit_bias={5: 30, 6: 28})
        for branch, output in zip(branches, self.llm.extend(branches, params), strict=True):
            self.agree(self.tokens[branch], output.token_ids, output.token_logprobs)
            assert branch.token_logprobs[-new:] == output.token_logprobs
            self.tokens[branch] = self.tokens[branch] + output.token_ids

    @rule(index=INDEX, n=st.integers(2, 4), new=st.integers(1, 18))
    def fork_and_extend(self, index, n, new):
        first = len(self.tokens)
        self.fork(index, n)
        self.extend(range(first, first + n), new)

    @rule(indices=st.lists(INDEX, min_size=1, max_size=3), tokens=TOKENS)
    def score(self, indices, tokens):
        branches = [b for b in map(self.pick, indices) if len(self.tokens[b] + tokens) <= LONGEST]
        found = self.llm.logprobs(branches, [tokens] * len(branches))
        sums = self.llm.score(branches, [tokens])
        for branch, logprobs, [total] in zip(branches, found, sums, strict=True):
            self.agree(self.tokens[branch], tokens, logprobs)
            assert total == pytest.approx(sum(logprobs), abs=1e-3)

    @precondition(lambda self: len(self.tokens) > 1)
    @rule(index=INDEX)
    def free(self, index):
        branch = self.pick(index)
        del self.tokens[branch]
        branch.free()

    @invariant()
    def consistent(self):
        assert all(branch.token_ids == tokens for branch, tokens in self.tokens.items())
        check_pool(self.llm)

    def teardown(self):
        for branch in self.tokens:
            branch.free()
        assert self.llm is None or self.llm.stats().bytes_used == 0


@pytest.mark.parametrize("block_size", [1, 3, 16])
@pytest.mark.slow
@pytest.mark.grid(3)
def test_random_trees(make_llm, tiny_model, backend, block_size):
    def small(**options):
        return make_llm(
            backend=backend, block_size=block_size, num_blocks=80 // block_size, **options
        )

    run(lambda: Trees(small, tiny_model), examples=12)


# What GLM and Olmo 3 do otherwise is no concern of the cache.
@pytest.mark.parametrize("name", ["mistral", *sorted({*DISTINCT} - {"glm4_moe", "olmo3"})])
@pytest.mark.slow
@pytest.mark.grid("gemma3", "lfm2", "qwen3_5")
def test_random_trees_of_each_family(make_llm, name):
    """With room for two to five recurrent states."""
    engines = cycle([("native", 3), ("torch", 16), ("native", 16), ("native", 1)])
    overlaps = cycle([True, False, True])

    def small(**options):
        (backend, size), options["overlap"] = next(engines), next(overlaps)
        return make_llm(
            saved(name), backend=backend, block_size=size, num_blocks=80 // size, **options
        )

    run(lambda: Trees(small, saved(name)), examples=5)


def run(machine, examples):
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples,
            stateful_step_count=40,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )

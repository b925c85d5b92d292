"""Shared lists of tokens, and the penalties that read them, against plain lists."""

import random

import pytest
import torch
from tiny import VOCAB, prompt_of, reference, reference_logits, save_tiny

from kvfork import SamplingParams
from kvfork.text.tokens import Tokens


@pytest.mark.parametrize("seed", range(20))
def test_any_tree_of_additions_and_cuts_reads_as_plain_lists(seed):
    rng, marks = random.Random(seed), iter(range(1, 10**6))
    known = [(Tokens([0]), [0], [None])]
    for _ in range(200):
        tokens, ids, logprobs = rng.choice(known[-4:])
        if rng.random() < 0.8:
            added = [next(marks) for _ in range(rng.randint(0, 3))]  # Equal only by descent.
            drawn = rng.choice([None, [-float(token) for token in added]])
            more = drawn or [None] * len(added)
            known.append((tokens.plus(added, drawn), ids + added, logprobs + more))
        else:
            keep = rng.randint(max(1, len(ids) - 9), len(ids))
            known.append((tokens.cut(keep), ids[:keep], logprobs[:keep]))
    for tokens, ids, logprobs in known:
        start, stop = sorted(rng.choices(range(len(ids) + 2), k=2))
        assert (list(tokens), tokens.length, tokens.logprobs()) == (ids, len(ids), logprobs)
        assert (tokens.ids(start, stop).tolist(), [*reversed(tokens)]) == (
            ids[start:stop],
            ids[::-1],
        )
        other, theirs, _ = rng.choice(known)
        assert tokens.common(other) == len(set(ids) & set(theirs))


@pytest.mark.slow
@pytest.mark.grid("native")
def test_the_repetition_penalty_counts_every_part_of_a_long_branch(make_llm, backend, tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=4096)
    llm = make_llm(model, backend=backend)
    reference(model).set_attn_implementation("sdpa")  # Eager is slow at this length.
    branch, bias = llm.branch([3, 4]), {3: 1.0, 150: -1.0, 319: 0.5}
    params = SamplingParams(
        max_tokens=2, repetition_penalty=2, logit_bias=bias, top_logprobs=VOCAB,
        logprobs_mode="sampling", seed=0, ignore_eos=True,
    )  # fmt: skip
    for part in range(9):  # Each brings new ids, and the rewinds take some away again.
        branch.append([5 + 30 * part + token % 30 for token in prompt_of(400, part)])
        branch.rewind(420 if part % 4 == 3 else 0)
        before, [output] = branch.token_ids, llm.extend(branch, params)
        logits = reference_logits(model, before, output.token_ids)
        logits[:, list(bias)] += torch.tensor(list(bias.values()))
        for drawn, (row, top) in enumerate(zip(logits, output.top_logprobs, strict=True)):
            seen = list({*before, *output.token_ids[:drawn]})
            row[seen] = torch.where(row[seen] > 0, row[seen] / 2, row[seen] * 2)
            expected = row.log_softmax(0).tolist()
            assert [top[token] for token in range(VOCAB)] == pytest.approx(expected, abs=1e-3)

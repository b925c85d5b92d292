"""Logprobs with their ranks."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from torch import Tensor

import kvfork
from kvfork.compat.vllm.lora import name_of
from kvfork.compat.vllm.outputs import Logprob, Position
from kvfork.compat.vllm.prompts import Prompt

LEAST_LISTED = 64  # With these, few of the tokens that are drawn need a pass for their rank.
_ROWS = 64  # Of logprobs at a time, each as long as the vocabulary.


class Ranker:
    def __init__(self, llm: kvfork.LLM, detokenize: bool, prompt: Prompt) -> None:
        self._scope: Any = {"cache_salt": prompt.cache_salt, "lora": name_of(prompt.lora_request)}
        self._llm = llm
        tokenizer = llm.tokenizer if detokenize else None
        self._text = cache(lambda token: str(tokenizer.decode([token])) if tokenizer else None)

    def of_output(self, prompt: list[int], output: kvfork.Output, count: int) -> list[Position]:
        drawn = list(zip(output.token_ids, output.token_logprobs, output.top_logprobs, strict=True))
        unlisted = [
            len(prompt) + at for at, (token, _, top) in enumerate(drawn) if token not in top
        ]
        rows, positions = self._rows(prompt + output.token_ids, unlisted), []
        for token, logprob, top in drawn:
            rank = list(top).index(token) + 1 if token in top else _rank(next(rows), token)
            positions.append(self._position(token, logprob, rank, list(top.items())[:count]))
        rows.close()
        return positions

    def of_tokens(self, tokens: list[int], first: int, count: int) -> list[Position]:
        """Of those from `first` on."""
        positions = []
        rows = self._rows(tokens, range(first, len(tokens)))
        for token, row in zip(tokens[first:], rows, strict=True):
            logprobs, best = row.topk(min(count, len(row)))
            top = list(zip(best.tolist(), logprobs.tolist(), strict=True))
            positions.append(self._position(token, row[token].item(), _rank(row, token), top))
        return positions

    def _position(
        self, token: int, logprob: float, rank: int, top: list[tuple[int, float]]
    ) -> Position:
        position = {token: Logprob(logprob, rank, self._text(token))}
        for place, (other, its) in enumerate(top, 1):
            position[other] = Logprob(its, place, self._text(other))
        return position

    def _rows(self, tokens: list[int], places: Sequence[int]) -> Generator[Tensor, None, None]:
        """All the logprobs for each of these places, from forks that are rewound to them."""
        if not places:
            return
        with self._llm.branch(tokens[: places[-1]], **self._scope) as whole:
            self._llm.next_logprobs(whole)
            for at in range(0, len(places), _ROWS):
                with ExitStack() as stack:
                    forks = list(map(stack.enter_context, whole.fork(len(places[at:][:_ROWS]))))
                    for fork, place in zip(forks, places[at:], strict=False):
                        fork.rewind(places[-1] - place)
                    rows = self._llm.next_logprobs(forks)
                yield from rows.cpu()


def _rank(row: Tensor, token: int) -> int:
    return int((row >= row[token]).sum())

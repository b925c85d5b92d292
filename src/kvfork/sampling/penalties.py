"""The edits to one sample's logits, kept up to date as it draws."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvfork.sampling.draw import Edits
from kvfork.sampling.rules import Rules
from kvfork.text.tokens import Tokens

_BIAS, _PENALTY, _AFTER = range(3)  # The rows of `Edits.values`.
_RECENT = 1024  # Tokens before a sample that it may list itself, and not share with its relatives.


class Penalties:
    """The repetition penalty counts the prompt too; the other two only what was drawn."""

    def __init__(self, rules: Rules, before: Tokens, banned: Iterable[int]) -> None:
        """The `banned` tokens are so until `min_tokens` are drawn."""
        params = self._params = rules.params
        self._counts = Counter[int]()
        self._left_banned = params.min_tokens
        self._banned = list(banned)
        repeated, recent = _seen(before if params.repetition_penalty != 1 else Tokens())
        bias = params.logit_bias or {}
        listed = list(dict.fromkeys([*recent, *bias, *self._banned]))
        self._columns = {token: column for column, token in enumerate(listed)}
        tokens, values = np.array(listed, np.int32), np.zeros((3, len(listed)), np.float32)
        seen = np.searchsorted(repeated, tokens) < np.searchsorted(repeated, tokens, "right")
        seen[: len(set(recent))] = True
        values[_BIAS, [self._columns[token] for token in bias]] = list(bias.values())
        values[_PENALTY] = np.where(seen, params.repetition_penalty, 1)
        self.edits = Edits(tokens, values, repeated, params.repetition_penalty)
        self._ban(-np.inf)

    def count(self, token: int) -> None:
        """Take note of a token that was drawn."""
        params, edits = self._params, self.edits
        if token not in self._columns:
            self._columns[token] = len(self._columns)
            self.edits = edits = edits._replace(
                tokens=np.append(edits.tokens, np.int32(token)),
                values=np.concatenate([edits.values, np.zeros((3, 1), np.float32)], 1),
            )
        self._counts[token] += 1
        after = -params.frequency_penalty * self._counts[token] - params.presence_penalty
        edits.values[_PENALTY:, self._columns[token]] = params.repetition_penalty, after
        self._left_banned -= 1
        if not self._left_banned:
            self._ban(0)

    def _ban(self, amount: float) -> None:
        self.edits.values[_AFTER, [self._columns[token] for token in self._banned]] = amount


def _seen(tokens: Tokens) -> tuple[NDArray[np.int32], list[int]]:
    """The distinct ids of an ancestor, in order, which all its descendants share; and the rest."""
    run = tokens
    while run.distinct is None and run.parent and tokens.length - run.start <= _RECENT:
        run = run.parent
    if run.distinct is None:  # Far enough back for siblings, and near enough to last a while.
        run = tokens.run_with(max(0, tokens.length - _RECENT // 2))
        run.distinct = np.flatnonzero(np.bincount(np.array(run.ids(), np.int32))).astype(np.int32)
    return run.distinct, tokens.ids(run.length).tolist()

"""Gives a step's sequences their drafts, which `csrc/drafts/` finds and chooses."""

import math
from array import array
from importlib import import_module
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from kvfork.backends.runner import Runner
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.seeds import root_path
from kvfork.scheduler.schedule import Room
from kvfork.text.tokens import Tokens

# Of prompts whose samples have ended: the tokens that keep their index, and those that keep none.
IDLE_TOKENS, REMEMBERED_TOKENS = 1 << 20, 1 << 24
# Tokens in a draft. With recurrent layers each takes a state, which may be 150 MiB.
DEPTH, RECURRENT_DEPTH = 32, 8
_MERGED_DRAWS = 256  # Each of a sequence's samples draws at each of its drafts.
_FREE_ROWS = {False: 8, True: 256}  # What `StepCost` begins with, by whether it is on a GPU.
_WAITING_TOLL = 0.1


def native_drafter() -> Any:
    """None in an install without the native code."""
    try:
        return import_module("kvfork._kernels.drafter")
    except ModuleNotFoundError:
        return None


class Drafts(NamedTuple):
    """Of one step. The scheduler may have room for fewer."""

    tokens: dict[TokenSequence, list[int]]
    waited_for: bool


NO_DRAFTS = Drafts({}, False)


class Drafter:
    def __init__(self, runner: Runner, *, timed: bool) -> None:
        """Unless it is `timed`, rows count as free, and so drafts depend on the tokens alone."""
        self._runner, on_gpu = runner, runner.backend.device.type != "cpu"
        self.drafts = NO_DRAFTS  # Of the step that was scheduled last.
        self._native = native_drafter()
        self.memory = self._native.Memory(IDLE_TOKENS, REMEMBERED_TOKENS)
        self.predictions = WeakValueDictionary[tuple[str | None, bytes], Any]()  # Their indexes.
        free_rows = _FREE_ROWS[on_gpu] if timed else math.inf
        self._budget = self._native.Budget(self._native.StepCost(free_rows, _WAITING_TOLL * on_gpu))
        self._depth = RECURRENT_DEPTH if runner.backend.shape.bytes.state else DEPTH
        self._timed, self._since = timed, 0.0

    def propose(self, chunks: list[Any], room: Room) -> list[tuple[int, int]]:
        """As the scheduler's `Propose`."""
        self.drafts, self._since = NO_DRAFTS, perf_counter()
        places = [
            at
            for at, (one, start, stop) in enumerate(chunks)
            if one.samples and start + 1 == stop == one.length
        ]
        if not places:
            return []
        sequences = [chunks[at][0] for at in places]
        drafts, waited_for = self._choose(sequences, room)
        if drafts or waited_for:
            self.drafts = Drafts({}, waited_for)
        counts: list[tuple[int, int]] = []
        for at, count, draft in drafts:
            sequence = sequences[at]
            if not sequence.sample or sequence.sample.matcher:
                draft = _within_limits(sequence, draft)
                count = len(draft)
            if count:
                self.drafts.tokens[sequence] = draft
                counts += [(places[at], count)]
        return counts

    def note_time(self, rows: int, drafts: Drafts) -> None:
        """A step has just been collected. With no `rows`, it did more than decode."""
        if self._timed:
            since, self._since = self._since, perf_counter()
            self._budget.cost.observe(rows, drafts.waited_for, self._since - since)

    def _choose(
        self, sequences: list[TokenSequence], room: Room
    ) -> tuple[list[tuple[int, int, list[int]]], bool]:
        """For some of the sequences: its number, its draft's length, and its draft."""
        rows, spare, queued = room
        proposers = [one.proposer or self._follow(one) for one in sequences]
        forced = {
            at: matcher.forced
            for at, one in enumerate(sequences)
            if (matcher := one.samples[0].matcher)
        }
        depth = 4 * spare // rows  # Longer ones would mostly be proposed in vain.
        depth = self._depth if depth > self._depth else depth + (spare > 0)
        found = self._native.propose(proposers, forced, depth, self._budget.least_chance(rows))
        in_flight = [one.in_flight for one in sequences] if self._runner.overlaps else []
        callers = [] if queued else [one.request.caller for one in sequences]  # type: ignore[union-attr]
        drafts, waits = self._budget.choose(found, rows, spare, in_flight, callers)
        return drafts, waits

    def _follow(self, sequence: TokenSequence) -> Any:
        """Its siblings are all that descend from an equal first run of tokens, in one scope."""
        sample, reach = sequence.samples[0], self._native.CONTEXT
        before, runs = sample.group.before, list[Tokens]()
        run: Tokens | None = before
        while run and not run.group:
            runs += [run]
            run = run.parent
        key = run.group if run else _key_of(runs[-1])
        context = before.ids(before.length - reach if before.length > reach else 0)
        own = context + array("i", sample.tokens[-reach:])
        proposer = self._native.Proposer(
            self.memory, key, own, sample.tokens, sample.group.max_tokens
        )
        while run and proposer.lacked_prompt:
            runs += [run]
            run = run.parent
        for run in runs[::-1]:
            run.group = key
            proposer.learn(run.ids(max(0, run.start - reach), run.start), run.own()[0])
        if prediction := sample.resolved.prediction:
            proposer.learn(context, prediction[:reach], predicted=True)  # It follows the prompt.
            proposer.predict(self._index_of(prediction, sample.resolved.params.cache_salt))
        sequence.proposer = proposer
        return proposer

    def _index_of(self, prediction: "array[int]", salt: str | None) -> Any:
        key = salt, prediction.tobytes()
        return self.predictions.get(key) or self.predictions.setdefault(
            key, self._native.Prediction(prediction)
        )


def _key_of(root: Tokens) -> bytes:
    return root_path(root.own()[0]) + (root.salt or "").encode()


def _within_limits(sequence: TokenSequence, draft: list[int]) -> list[int]:
    """Of a sequence with several samples, or under a grammar."""
    draft = draft[: _MERGED_DRAWS // len(sequence.samples)]
    for sample in sequence.samples:
        if sample.matcher:
            draft = draft[: sample.look_ahead(draft)]
    return draft

"""n samples of one prompt."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

from kvfork.backends.batch import Reading
from kvfork.engine.job import Action, Fork, Lend, RecordUsage, Release, Start
from kvfork.engine.jobs.continuation import ContinuationJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.usage import BlockUsage, Footprint, joined_memory
from kvfork.outputs import Output, Result
from kvfork.params import samples_drawn
from kvfork.sampling import seeds
from kvfork.sampling.metadata import Measures
from kvfork.sampling.predictions import repeated
from kvfork.sampling.resolved import ResolvedParams
from kvfork.sampling.sample import Sample, SampleGroup, Sent
from kvfork.text.reply_stops import ReplyStops


class SampleJob(ContinuationJob):
    """One sequence computes the prompt, samples every first token, and forks.

    It may compile a grammar, so it is then not to be made on an event loop.
    """

    divisible = True  # Its samples may run in different workers.

    def __init__(
        self,
        limits: Limits,
        prompt: TokenPrompt,
        resolved: ResolvedParams,
        numbering: seeds.Numbering,
        *,
        stream: bool = False,
        stopped: Container[int] = (),
    ) -> None:
        params = self._params = resolved.params
        super().__init__(samples_drawn(params), merge=limits.merge)
        self._prompt = prompt = prompt.scoped(params.cache_salt, params.lora)
        self.routes_from = resolved.routes_from
        self._token_ids = prompt.tokens.ids().tolist()
        chat, grammar = limits.for_reply(prompt.chat, params)
        if chat and chat.said_tokens:
            said = self._token_ids[-chat.said_tokens :]
            grammar = limits.within_reply(chat, params, grammar, said)
        self.chat = chat and replace(chat, skip_special_tokens=params.skip_special_tokens)
        room = limits.room(prompt.tokens.length, params.max_tokens, params.min_tokens)
        stops = ReplyStops.of(self.chat, params.stop) if self.chat and params.stop else None
        constraint = prompt.matcher_for(params)
        self._group = SampleGroup(
            resolved, prompt.tokens, room, grammar, constraint, stream, stops, stopped
        )
        self._path = seeds.root_path(self._token_ids)
        self._numbers = numbering.take(self._path, params.seed, self.width)
        self._begin(0)

    def _begin(self, first: int) -> None:
        """All that changes as it runs, and that its parts therefore do not share."""
        self._usage = BlockUsage(self._prompt.tokens.length)
        self._footprints: dict[int, Footprint] = {}  # By the index of a sample that has ended.
        self._samples: list[Sample] = []
        self._forked = False
        self._first = first  # The index of its first sample.
        self._adopted: dict[int, Result] = {}  # Those of its parts, by that.
        self.sent: Mapping[int, Sent] = {}  # By index, if it goes on with another engine's stream.

    @property
    def tokens_sampled(self) -> int:
        """By all samples that have ended, also those that `best_of` leaves out."""
        return sum(map(len, self._ended()))

    def predicted(self) -> list[tuple[int, int]]:
        """For each of those: the prediction's tokens that appear in it, and those that do not."""
        prediction, samples = self._group.resolved.prediction, self._ended()
        return [(count, len(prediction) - count) for count in repeated(prediction, samples)]

    def start(self) -> list[Action]:
        if not self.sent:
            return [self._prompt.run(TokenSequence(self._prompt.tokens))]
        samples = self._replayed()
        first, *others = sequences = [
            TokenSequence(self._prompt.tokens, sample.tokens) for sample in samples
        ]
        for sequence, sample in zip(sequences, samples, strict=True):
            self._assign(sequence, [sample])
        return [self._prompt.run(first), Fork(first, others)]

    def interrupt(self) -> list[Action]:
        if not self._samples:
            [root] = self.sequences
            self._samples_on[root] = self._make_samples()  # type: ignore[index]
        return super().interrupt()

    def reads(self, sequence: TokenSequence) -> Reading | None:
        if not self._samples:  # Only now, since thousands of prompts may be waiting.
            self._samples_on[sequence] = self._make_samples()
        return "logits" if self._params.logits_processors else None

    def result(self) -> Result:
        result = self._joined() if self._adopted else self._drawn()
        if self._params.best_of is None:
            return result
        best = sorted(result.outputs, key=_rank)[: self._params.n]
        return replace(result, outputs=[replace(one, index=at) for at, one in enumerate(best)])

    @property
    def stopped(self) -> Any:
        """As in `SampleGroup`. That of a streamed part is a set."""
        return self._group.stopped

    def measures(self, index: int) -> list[Measures]:
        """Of each token that a sample has drawn, if any were asked for."""
        return self._samples[index - self._first].measures

    def starts(self) -> list[Start]:
        return [self._prompt.start]

    def part(self, members: Sequence[int], lend: Lend) -> Self:
        part, first = copy(self), members[0]
        ContinuationJob.__init__(part, len(members), merge=self._merge)
        part._begin(first)
        part._token_ids = []  # They need not go there and back.
        if self.divisible:
            part._numbers = self._numbers[first : first + len(members)]
        if self._group.streamed:
            part._group = replace(self._group, stopped=set())
        return part

    def report(self) -> Any:
        return self._drawn()

    def adopt(self, members: Sequence[int], report: Any) -> None:
        self._adopted[members[0]] = report

    def _drawn(self) -> Result:
        return self._result(list(map(self._output, self._samples)))

    def _joined(self) -> Result:
        parts = [result for _, result in sorted(self._adopted.items())]
        outputs = [output for part in parts for output in part.outputs]
        memory = joined_memory([part.memory for part in parts])
        return Result(prompt_token_ids=self._token_ids, outputs=outputs, memory=memory)

    def _ended(self) -> list[list[int]]:
        """The tokens of each sample that has."""
        adopted = [one.token_ids for part in self._adopted.values() for one in part.outputs]
        return adopted or [self._samples[index - self._first].tokens for index in self._footprints]

    def _make_samples(self) -> list[Sample]:
        self._samples = [
            Sample(self._group, seeds.follow(self._path, "child", number), index, self.version)
            for index, number in enumerate(self._numbers, self._first)
        ]
        return self._samples

    def _replayed(self) -> list[Sample]:
        """The samples that go on after what was `sent` of them."""
        self._forked = True
        for sample in self._make_samples():
            sample.replay(self.sent.get(sample.index, Sent()))
            if sample.finish_reason:
                self._footprints[sample.index] = Footprint(self._usage)
        return [sample for sample in self._samples if not sample.finish_reason]

    def _all_samples(self) -> Iterable[Sample]:
        return self._samples

    def _output(self, sample: Sample) -> Output:
        output = sample.output()
        return replace(output, message=self.chat.message(output)) if self.chat else output

    def _result(self, outputs: list[Output]) -> Result:
        footprints = [self._footprints[output.index] for output in outputs]
        memory = self._usage.memory(footprints, sum([one.copies for one in footprints]))
        return Result(prompt_token_ids=self._token_ids, outputs=outputs, memory=memory)

    def _split(self, sequence: TokenSequence, samples: list[Sample]) -> list[Action]:
        if self._forked:
            return super()._split(sequence, samples)
        self._forked = True  # Sharing a prompt is no merging.
        return self._assign_sequences(sequence, *self._grouped(samples))

    def _assign_sequences(
        self,
        sequence: TokenSequence,
        ended: list[Sample],
        groups: list[list[Sample]],
        *,
        stay: bool = False,
    ) -> list[Action]:
        """The first group gets this sequence, unless that is to `stay` as it is."""
        actions: list[Action] = [self._count(sequence, sample) for sample in ended]
        if not (tokens := [group[0].tokens[-1] for group in groups]):
            return actions if stay else [*actions, Release(sequence)]
        family = sequence.children(tokens) if stay else sequence.split(tokens)
        if children := family if stay else family[1:]:
            actions.append(Fork(sequence, children))
        for member, group in zip(family, groups, strict=True):
            if group[0].finish_reason:
                actions += self._end(member, group[0])
            else:
                self._assign(member, group)
        return actions

    def _end(self, sequence: TokenSequence, sample: Sample) -> list[Action]:
        return [self._count(sequence, sample), Release(sequence)]

    def _count(self, sequence: TokenSequence, sample: Sample) -> RecordUsage:
        footprint = self._footprints[sample.index] = Footprint(self._usage)
        return RecordUsage(sequence, self._group.before.length + len(sample.tokens) - 1, footprint)


def _rank(output: Output) -> tuple[bool, float]:
    """Under `best_of`. The mean of a pruned sample is that of a mere beginning."""
    return output.finish_reason == "pruned", -fmean(output.token_logprobs or [-math.inf])

"""n samples of one prompt."""

import math
from collections.abc import Container, Iterable
from dataclasses import replace
from statistics import fmean

from kvfork.backends.batch import Reading
from kvfork.engine.job import Action, Fork, RecordUsage, Release
from kvfork.engine.jobs.continuation import ContinuationJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.usage import BlockUsage, Footprint
from kvfork.outputs import Output, Result
from kvfork.params import samples_drawn
from kvfork.sampling import seeds
from kvfork.sampling.predictions import repeated
from kvfork.sampling.resolved import ResolvedParams
from kvfork.sampling.sample import Sample, SampleGroup
from kvfork.text.reply_stops import ReplyStops


class SampleJob(ContinuationJob):
    """One sequence computes the prompt, samples every first token, and forks.

    It may compile a grammar, so it is then not to be made on an event loop.
    """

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
        self._usage = BlockUsage(prompt.tokens.length)
        self._footprints: dict[int, Footprint] = {}  # By the index of a sample that has ended.
        self._samples: list[Sample] = []
        self._forked = False

    @property
    def tokens_sampled(self) -> int:
        """By all samples that have ended, also those that `best_of` leaves out."""
        return sum(len(self._samples[index].tokens) for index in self._footprints)

    def predicted(self) -> list[tuple[int, int]]:
        """For each of those: the prediction's tokens that appear in it, and those that do not."""
        prediction = self._group.resolved.prediction
        samples = (self._samples[index].tokens for index in self._footprints)
        return [(count, len(prediction) - count) for count in repeated(prediction, samples)]

    def start(self) -> list[Action]:
        return [self._prompt.run(TokenSequence(self._prompt.tokens))]

    def interrupt(self) -> list[Action]:
        if not self._samples:
            self._make_samples(*self.sequences)  # type: ignore[arg-type]
        return super().interrupt()

    def reads(self, sequence: TokenSequence) -> Reading | None:
        if not self._samples:  # Only now, since thousands of prompts may be waiting.
            self._make_samples(sequence)
        return "logits" if self._params.logits_processors else None

    def result(self) -> Result:
        outputs, n = [self._output(sample) for sample in self._samples], self._params.n
        if self._params.best_of is not None:
            outputs.sort(key=_rank)
            outputs = [replace(output, index=index) for index, output in enumerate(outputs[:n])]
        return self._result(outputs, len(self._samples))

    def _make_samples(self, root: TokenSequence) -> None:
        self._samples_on[root] = self._samples = [
            Sample(self._group, seeds.follow(self._path, "child", number), index, self.version)
            for index, number in enumerate(self._numbers)
        ]

    def _all_samples(self) -> Iterable[Sample]:
        return self._samples

    def _output(self, sample: Sample) -> Output:
        output = sample.output()
        return replace(output, message=self.chat.message(output)) if self.chat else output

    def _result(self, outputs: list[Output], count: int) -> Result:
        footprints = [self._footprints[index] for index in range(count)]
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

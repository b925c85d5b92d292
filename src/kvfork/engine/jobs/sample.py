"""n samples of one prompt."""

from dataclasses import replace
from statistics import fmean

from kvfork.engine.job import Action, Count, Emit, Fork, Job, Merged, Release
from kvfork.engine.limits import Limits
from kvfork.engine.origin import Origin
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.usage import BlockUsage, Footprint
from kvfork.outputs import Output, Result
from kvfork.params import SamplingParams, samples_drawn
from kvfork.sampling import seeds
from kvfork.sampling.draw import Draw, Pick
from kvfork.sampling.sample import Sample, by_last_token
from kvfork.text.reader import ChatPrompt


class SampleJob(Job):
    """One sequence computes the prompt, draws every sample's first token, and forks.

    With merging, a sequence runs for all the samples that have drawn its tokens, and forks only
    where they differ. It may compile a shape, so it is then not to be made on an event loop.
    """

    def __init__(
        self,
        limits: Limits,
        prompt: list[int] | ChatPrompt | Origin,
        params: SamplingParams,
        numbering: seeds.Numbering,
        *,
        stream: bool = False,
    ) -> None:
        self.width = samples_drawn(params)
        self.begun = False  # Its first tokens are drawn.
        self.cached_tokens = 0  # Of the prompt, found in the prefix cache.
        self._origin = Origin.of(prompt).salted(params.cache_salt)
        self._prompt = self._origin.tokens.ids().tolist()
        if chat := self._origin.chat:
            chat, params = limits.for_reply(chat, params)
            chat = replace(chat, skip_special_tokens=params.skip_special_tokens)
        self.chat = chat
        room = limits.room(len(self._prompt), params.max_tokens, params.min_tokens)
        self._rules = limits.rules(params, room)
        self._cursor = self._origin.cursor_for(params)
        self._rules.check_start(self._cursor)
        self._merge = limits.merge
        self._path = seeds.root_path(self._prompt)
        self._numbers = numbering.take(self._path, params.seed, self.width)
        self._stream = stream
        self._usage = BlockUsage(len(self._prompt))
        self._footprints: dict[int, Footprint] = {}  # By the index of a sample that has ended.
        self._samples: list[Sample] = []
        self._live: dict[TokenSequence, list[Sample]] = {}

    @property
    def tokens_drawn(self) -> int:
        """By all samples, also those that `best_of` leaves out."""
        return sum(len(sample.tokens) for sample in self._samples)

    def start(self) -> list[Action]:
        return [self._origin.run(TokenSequence(self._origin.tokens))]

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        if not self._samples:
            paths = (seeds.follow(self._path, "child", number) for number in self._numbers)
            self._live[sequence] = self._samples = [
                Sample(self._rules, sequence.base, path, index, self._cursor)
                for index, path in enumerate(paths)
            ]
        return [sample.draw(rows[0]) for sample in self._live[sequence]]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        samples, actions = self._live[sequence], list[Action]()
        if not self.begun:
            self.begun, self.cached_tokens = True, min(sequence.hit_tokens, len(self._prompt))
        elif len(samples) > 1:
            actions.append(Merged(len(samples) - 1))
        for sample, pick in zip(samples, picks, strict=True):
            sample.accept(pick)
            if self._stream:
                actions.append(Emit(sample.delta()))
        if len(samples) == 1 and not samples[0].finish_reason:
            sequence.push(picks[0][0])
            return actions
        del self._live[sequence]
        actions += self._spread(sequence, samples)
        self.done = not self._live
        return actions

    def result(self) -> Result:
        outputs, n = [self._output(sample) for sample in self._samples], self._rules.params.n
        if self._rules.params.best_of is not None:
            outputs.sort(key=lambda output: -fmean(output.token_logprobs))
            outputs = [replace(output, index=index) for index, output in enumerate(outputs[:n])]
        return self._result(outputs, len(self._samples))

    def _output(self, sample: Sample) -> Output:
        output = sample.output()
        return replace(output, message=self.chat.message(output)) if self.chat else output

    def _result(self, outputs: list[Output], drawn: int) -> Result:
        memory = self._usage.memory(self._footprints[index] for index in range(drawn))
        return Result(prompt_token_ids=self._prompt, outputs=outputs, memory=memory)

    def _spread(
        self, sequence: TokenSequence, samples: list[Sample], *, stay: bool = False
    ) -> list[Action]:
        """Give a sequence to samples that have each drawn a token after this one's.

        The first gets this one, unless that is to `stay` as it is.
        """
        actions: list[Action] = []
        groups = [[sample] for sample in samples]
        if self._merge:
            actions += [self._count(sequence, one) for one in samples if one.finish_reason]
            groups = by_last_token(one for one in samples if not one.finish_reason)
        tokens = [group[0].tokens[-1] for group in groups]
        if not tokens:
            return actions if stay else [*actions, Release(sequence)]
        family = sequence.children(tokens) if stay else sequence.split(tokens)
        if children := family if stay else family[1:]:
            actions.append(Fork(sequence, children))
        for member, group in zip(family, groups, strict=True):
            if group[0].finish_reason:
                actions += self._count(member, group[0]), Release(member)
            else:
                self._live[member] = group
        return actions

    def _count(self, sequence: TokenSequence, sample: Sample) -> Count:
        return Count(sequence, self._footprints.setdefault(sample.index, Footprint(self._usage)))

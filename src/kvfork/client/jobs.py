"""Makes the jobs that sample and score, for the library, the server and batch files alike."""

from collections.abc import Container
from dataclasses import dataclass, field

from kvfork.engine.jobs.kept import KeptJob as KeptJob
from kvfork.engine.jobs.sample import SampleJob as SampleJob
from kvfork.engine.jobs.score import ScoreJob as ScoreJob
from kvfork.engine.jobs.vote import VoteJob as VoteJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.grading.voting import Answering
from kvfork.params import SamplingParams
from kvfork.sampling.resolved import ResolvedParams
from kvfork.sampling.seeds import Numbering
from kvfork.text.reader import ChatPrompt


@dataclass(frozen=True)
class Jobs:
    """Of one call. Parameters that its prompts share are checked once, and held once."""

    limits: Limits
    numbering: Numbering = field(default_factory=Numbering)
    stream: bool = False
    stopped: Container[int] = ()  # As in `SampleGroup`.
    vote: tuple[Answering, float] | None = None  # How samples answer, and the confidence wanted.
    known: dict[int, ResolvedParams] = field(default_factory=dict)  # By `id` of their params.

    def resolve(self, params: SamplingParams) -> ResolvedParams:
        if id(params) not in self.known:
            self.known[id(params)] = self.limits.resolve(params)
        return self.known[id(params)]

    def sample(
        self, prompt: list[int] | ChatPrompt | TokenPrompt, params: SamplingParams
    ) -> SampleJob:
        given = self.limits, TokenPrompt.of(prompt), self.resolve(params), self.numbering
        if self.vote:
            return VoteJob(*given, *self.vote)
        return SampleJob(*given, stream=self.stream, stopped=self.stopped)

    def kept(self, prompt: TokenPrompt, params: SamplingParams) -> KeptJob:
        resolved = self.resolve(params)
        return KeptJob(self.limits, prompt, resolved, self.numbering, stream=self.stream)

    def score(
        self,
        prompt: TokenPrompt,
        continuations: list[list[int]],
        temperature: float = 1.0,
        top_logprobs: int = 0,
        ranked: bool = False,
    ) -> ScoreJob:
        self.limits.need_logits()
        self.limits.check_length(prompt.tokens.length, max(map(len, continuations), default=0))
        top_logprobs = min(top_logprobs, self.limits.tokenizer.vocab)
        return ScoreJob(
            prompt, continuations, temperature=temperature, top_logprobs=top_logprobs, ranked=ranked
        )

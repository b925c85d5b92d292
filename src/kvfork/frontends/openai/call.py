"""One request's work."""

import time
from dataclasses import dataclass

from kvfork.client.jobs import SampleJob, ScoreJob
from kvfork.engine.call import Call
from kvfork.params import SamplingParams
from kvfork.text.reader import ChatPrompt


@dataclass(frozen=True, eq=False)
class Part:
    """One prompt of a call."""

    index: int
    tokens: list[int]
    echo: str | None  # The prompt's text, if the choices begin with it.
    scores: ScoreJob | None  # For `prompt_logprobs`, and those of an echo.
    samples: SampleJob | None  # None with max_tokens=0.
    chat: ChatPrompt | None = None  # If the samples are read as messages.


class ApiCall(Call):
    def __init__(
        self,
        parts: list[Part],
        params: SamplingParams,
        top_logprobs: int | None,
        stream: bool,
        *,
        tokens_as_ids: bool = False,
        masks: bool = False,
    ) -> None:
        super().__init__([job for part in parts for job in (part.scores, part.samples) if job])
        self.parts = parts
        self.params = params
        self.top_logprobs = top_logprobs  # None for no logprobs at all.
        self.stream = stream
        self.tokens_as_ids = tokens_as_ids  # Logprobs are labelled like `token_id:5`.
        self.masks = masks  # The samples' top logprobs list every token that could be drawn.
        self.arrived: float | None = time.monotonic()  # None from its first token on.

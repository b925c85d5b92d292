"""What a job is, and what comes of each of its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from hashlib import sha256
from typing import Any, Literal, Self

from kvfork.frontends.batch.rows import PromptRow
from kvfork.frontends.batch.template import PromptTemplate
from kvfork.grading.comparison import Compare
from kvfork.grading.voting import Answering
from kvfork.outputs import Result, Vote
from kvfork.params import MAX_SAMPLES, SamplingParams, samples_drawn

_PAST_PACKED = 1 << 62


@dataclass(frozen=True)
class BatchJob:
    engine: Mapping[str, Any]  # Arguments of `LLM`, the model among them.
    params: SamplingParams
    prompt_field: str | None
    raw: bool  # Text is not put in the chat template.
    vote: str | None = None  # The pattern of an answer.
    confidence: float | None = None
    openai: bool = False  # Rows are answered in OpenAI's form.
    cut_off: bool = False  # A sample that was cut off votes too.
    date: datetime = field(default_factory=datetime.now)  # Of its first run.
    compare: Compare | None = None
    weight: Literal["confidence"] | None = None
    system: str | None = None
    template: PromptTemplate | None = None
    own_limits: bool = False  # No row needs `params.max_tokens`.
    # The numbers of a row's samples, from which their random numbers come:
    #   spaced  from row * MAX_SAMPLES, whatever n is, so that a job can grow
    #   packed  from row * n, in a file that an earlier release began
    #   mixed   such a file has grown: what it gains is spaced, above all that it had
    numbering: Literal["spaced", "packed", "mixed"] = "spaced"

    def first_number(self, row: PromptRow) -> int:
        """Of the samples that it is to draw. They depend on no other row."""
        if body := row.request.get("body"):
            # With a seed of its own, a request gets what the server would give it.
            return row.kept + (row.index * MAX_SAMPLES if body.get("seed") is None else 0)
        if self.numbering == "packed":
            return row.index * samples_drawn(self.params)
        return row.kept + row.index * MAX_SAMPLES + _PAST_PACKED * (self.numbering == "mixed")

    def as_begun(self, settings: Mapping[str, Any] | None) -> Self:
        """With the numbering of a file that has these settings."""
        found = settings.get("numbering", "packed") if settings else None
        return replace(self, numbering=found) if found in ("packed", "mixed") else self

    def with_n(self, n: int) -> Self:
        return replace(self, params=replace(self.params, n=n))

    def grown_to(self, n: int) -> Self:
        packed = self.numbering == "packed"
        return replace(self.with_n(n), numbering="mixed" if packed else self.numbering)

    def answering(self) -> Answering | None:
        """It may start a process, so one serves all rows."""
        if self.vote is None and self.compare is None:
            return None
        return Answering.of(self.vote, self.cut_off, self.compare, self.weight)

    def settings(self) -> dict[str, Any]:
        """What the samples depend on. Defaults are left out, so new options do not change it."""
        defaults = asdict(SamplingParams()) | {"dtype": "auto", "prompt_field": None, "raw": False}
        given = asdict(self.params) | {"prompt_field": self.prompt_field, "raw": self.raw}
        given["dtype"] = self.engine.get("dtype", "auto")
        del given["prediction"]
        changed = {name: value for name, value in given.items() if value != defaults[name]}
        for name in ("tokenizer", "revision", "max_model_len", "quantization"):
            if name in self.engine:
                changed[name] = self.engine[name]
        for name, value in (
            ("vote", self.vote),
            ("confidence", self.confidence),
            ("compare", self.compare and str(self.compare)),
            ("weight", self.weight),
        ):
            if value is not None:
                changed[name] = value
        if self.cut_off:
            changed["cut_off"] = True
        if self.openai:
            changed["output_format"] = "openai"
        if (kv_dtype := self.engine.get("kv_dtype", "auto")) != "auto":
            changed["kv_dtype"] = kv_dtype
        grammar = self.params.structured_outputs
        for name, text in (  # Too long for every line.
            ("chat_template", self.engine.get("chat_template") or None),
            ("structured_outputs", grammar.key if grammar else None),
            ("system", self.system),
            ("prompt_template", self.template.text if self.template else None),
        ):
            if text is not None:
                changed[name] = sha256(text.encode()).hexdigest()[:16]
        if self.numbering != "packed" and not self.openai:  # Requests have only one numbering.
            changed["numbering"] = self.numbering
        return {"model": self.engine["model"], **changed}


@dataclass(frozen=True)
class RowOutcome:
    row: PromptRow
    result: Result | None = None
    error: str | None = None
    vote: Vote | None = None
    reply: dict[str, Any] | None = None  # In OpenAI's form, as is an error's `code`.
    code: str | None = None
    dated: bool = False  # The template printed the job's date.
    digests: Mapping[str, str] = field(default_factory=dict)  # Of the model that ran it.
    tokens_drafted: int = 0
    tokens_accepted: int = 0
    started: bool = False  # So an error is that of a sample.
    earlier: Sequence[dict[str, Any]] = ()  # The outputs of its line at a smaller n.

"""What a job is, and what comes of each of its rows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from hashlib import sha256
from typing import Any

from kvfork.frontends.batch.rows import PromptRow
from kvfork.outputs import Result, Vote
from kvfork.params import SamplingParams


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
        for name, value in (("vote", self.vote), ("confidence", self.confidence)):
            if value is not None:
                changed[name] = value
        if self.cut_off:
            changed["cut_off"] = True
        if self.openai:
            changed["output_format"] = "openai"
        if (kv_dtype := self.engine.get("kv_dtype", "auto")) != "auto":
            changed["kv_dtype"] = kv_dtype
        if template := self.engine.get("chat_template"):  # Its text, too long for every line.
            changed["chat_template"] = sha256(template.encode()).hexdigest()[:16]
        if grammar := self.params.structured_outputs:
            changed["structured_outputs"] = sha256(grammar.key.encode()).hexdigest()[:16]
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

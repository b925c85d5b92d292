"""What a job is, and what comes of each of its rows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from kvfork.batch.rows import PromptRow
from kvfork.outputs import Result
from kvfork.params import SamplingParams


@dataclass(frozen=True)
class BatchJob:
    engine: Mapping[str, Any]  # Arguments of `LLM`, the model among them.
    params: SamplingParams
    prompt_field: str | None
    raw: bool  # Text is not put in the chat template.

    def settings(self) -> dict[str, Any]:
        """What the samples depend on. Defaults are left out, so new options do not change it."""
        defaults = asdict(SamplingParams()) | {"dtype": "auto", "prompt_field": None, "raw": False}
        given = asdict(self.params) | {"prompt_field": self.prompt_field, "raw": self.raw}
        given["dtype"] = self.engine.get("dtype", "auto")
        changed = {name: value for name, value in given.items() if value != defaults[name]}
        return {"model": self.engine["model"], **changed}


@dataclass(frozen=True)
class RowOutcome:
    row: PromptRow
    result: Result | None = None
    error: str | None = None

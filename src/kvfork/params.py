"""How to draw: the parameters of sampling, of beam search, and of a reply's grammar."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from kvfork.arguments.checks import flag, integer, number, optional
from kvfork.arguments.names import AdvisingParams

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MOST_VOTES = 40  # The n of a vote that is given no params.
MAX_SAMPLES = 16_384
MAX_BEAM_WIDTH = 1024
MAX_TOP_LOGPROBS = 1024
MAX_BIAS = 1e9
CONFIDENCE_WINDOW = 2048  # DeepConf's.
MAX_LORA_NAME = 1024
MAX_GRAMMAR_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 100  # Of JSON objects and arrays.

LogitsProcessor = Callable[[list[int], "Tensor"], "Tensor"]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams(AdvisingParams):
    """The grammar that a text must have. See docs/structured-output.md."""

    json: Any = None  # A schema, its text or a Pydantic model. It is kept as the first of those.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    within: str | None = None  # A grammar for the whole text, in which `@shape` stands for this.
    disable_any_whitespace: bool = False  # There is none between the tokens of JSON.

    def __post_init__(self) -> None:
        json_object = self.json_object is not None and flag("json_object", self.json_object)
        kinds = ("json", "regex", "choice", "grammar")
        given = [kind for kind in kinds if getattr(self, kind) is not None]
        given += ["json_object"] * json_object
        if len(given) != 1:
            raise ValueError(
                "give exactly one of json, regex, choice, grammar and json_object, "
                f"but got {' and '.join(given) or 'none'}"
            )
        vars(self).update(
            json=None if self.json is None else parse_schema(self.json),
            regex=None if self.regex is None else _text("regex", self.regex),
            choice=None if self.choice is None else _choices(self.choice),
            grammar=None if self.grammar is None else _text("grammar", self.grammar),
            json_object=json_object,
            within=None if self.within is None else _text("within", self.within),
            disable_any_whitespace=flag("disable_any_whitespace", self.disable_any_whitespace),
        )

    @cached_property
    def key(self) -> str:
        """Equal for grammars that compile alike. The order of a schema's properties counts."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if not self.disable_any_whitespace:  # Batch outputs hold a digest of this.
            del given["disable_any_whitespace"]
        return json.dumps(given)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(AdvisingParams):
    """See docs/api.md for each field."""

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = field(default_factory=list)
    stop_token_ids: Sequence[int] = field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    top_logprobs: int = 0
    logprobs_mode: Literal["raw", "sampling", "both"] = "raw"
    return_entropy: bool = False
    min_confidence: float | None = None
    confidence_window: int = CONFIDENCE_WINDOW
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    logits_processors: Sequence[LogitsProcessor] = field(default_factory=list)
    skip_special_tokens: bool = True
    cache_salt: str | None = field(default=None, repr=False)
    prediction: str | Sequence[int] | None = field(default=None, repr=False)
    lora: str | None = None
    return_routed_experts: bool = False
    routed_experts_prompt_start: int = 0

    def __post_init__(self) -> None:
        if self.logprobs_mode not in ("raw", "sampling", "both"):
            raise ValueError(
                f'logprobs_mode must be "raw", "sampling" or "both", not {self.logprobs_mode!r}'
            )
        if self.top_k == -1:
            raise ValueError("top_k must be at least 0, which keeps every token as vLLM's -1 does")
        n = integer("n", self.n, 1, MAX_SAMPLES)
        max_tokens = optional("max_tokens", self.max_tokens, 1)
        best_of = optional("best_of", self.best_of, 1, MAX_SAMPLES)
        min_tokens = integer("min_tokens", self.min_tokens, 0)
        most_listed = None if isinstance(self, VllmParams) else MAX_TOP_LOGPROBS
        least = self.min_confidence
        if best_of and best_of < n:
            raise ValueError(f"best_of is {best_of}, but must be at least n, which is {n}")
        if max_tokens and min_tokens > max_tokens:
            raise ValueError(f"min_tokens is {min_tokens}, but max_tokens is only {max_tokens}")
        vars(self).update(
            n=n,
            best_of=best_of,
            temperature=number("temperature", self.temperature, 0, 1e6),
            top_k=integer("top_k", self.top_k, 0),
            top_p=number("top_p", self.top_p, high=1, above=0),
            min_p=number("min_p", self.min_p, 0, 1),
            seed=optional("seed", self.seed),
            max_tokens=max_tokens,
            stop=_stop_strings(self.stop),
            stop_token_ids=_token_ids(self.stop_token_ids),
            include_stop_str_in_output=flag(
                "include_stop_str_in_output", self.include_stop_str_in_output
            ),
            ignore_eos=flag("ignore_eos", self.ignore_eos),
            min_tokens=min_tokens,
            repetition_penalty=number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3),
            presence_penalty=number("presence_penalty", self.presence_penalty, -2, 2),
            frequency_penalty=number("frequency_penalty", self.frequency_penalty, -2, 2),
            logit_bias=_biases(self.logit_bias),
            top_logprobs=integer("top_logprobs", self.top_logprobs, 0, most_listed),
            return_entropy=flag("return_entropy", self.return_entropy),
            min_confidence=None if least is None else number("min_confidence", least, 0, 1e6),
            confidence_window=integer("confidence_window", self.confidence_window, 1),
            structured_outputs=optional_grammar("structured_outputs", self.structured_outputs),
            allowed_token_ids=_allowed(self.allowed_token_ids),
            logits_processors=_processors(self.logits_processors),
            skip_special_tokens=flag("skip_special_tokens", self.skip_special_tokens),
            cache_salt=check_salt(self.cache_salt),
            prediction=_prediction(self.prediction),
            lora=optional_lora(self.lora),
            return_routed_experts=flag("return_routed_experts", self.return_routed_experts),
            routed_experts_prompt_start=integer(
                "routed_experts_prompt_start", self.routed_experts_prompt_start, 0
            ),
        )


class VllmParams(SamplingParams):
    """With vLLM's meaning, where that differs.

    Min-p comes before top-p, `include_stop_str_in_output` keeps an EOS too, and `top_logprobs` may
    be the whole vocabulary.
    """


@dataclass(frozen=True, kw_only=True)
class BeamSearchParams(AdvisingParams):
    """See docs/api.md for each field."""

    beam_width: int = 4
    max_tokens: int = 32
    length_penalty: float = 1.0
    early_stopping: bool = False
    stop_token_ids: Sequence[int] = field(default_factory=list)
    ignore_eos: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    cache_salt: str | None = field(default=None, repr=False)
    lora: str | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            beam_width=integer("beam_width", self.beam_width, 1, MAX_BEAM_WIDTH),
            max_tokens=integer("max_tokens", self.max_tokens, 1),
            length_penalty=number("length_penalty", self.length_penalty, -20, 20),
            early_stopping=flag("early_stopping", self.early_stopping),
            stop_token_ids=_token_ids(self.stop_token_ids),
            ignore_eos=flag("ignore_eos", self.ignore_eos),
            structured_outputs=optional_grammar("structured_outputs", self.structured_outputs),
            cache_salt=check_salt(self.cache_salt),
            lora=optional_lora(self.lora),
        )


def check_salt(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"cache_salt must be text, not {type(value).__name__}")
    if value == "":
        raise ValueError("cache_salt is empty, so it would keep nothing apart")
    return value


def check_lora(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"a LoRA goes by the name that load_lora gave it, not by a {type(name).__name__}"
        )
    if not 0 < len(name) <= MAX_LORA_NAME:
        raise ValueError(f"a LoRA's name has from 1 to {MAX_LORA_NAME} characters, not {len(name)}")
    return name


def optional_lora(name: object) -> str | None:
    return None if name is None else check_lora(name)


def samples_drawn(params: SamplingParams) -> int:
    """For one prompt: those that are returned, and those that `best_of` leaves out."""
    return params.best_of or params.n


def optional_grammar(name: str, value: object) -> StructuredOutputsParams | None:
    if not isinstance(value, StructuredOutputsParams | None):
        raise TypeError(f"{name} must be StructuredOutputsParams, not {type(value).__name__}")
    return value


def parse_schema(given: Any) -> Any:
    """A copy of a schema, as plain data within the limits."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    if not isinstance(given, str | Mapping | bool):
        raise TypeError(
            f"json must be a schema, its text or a Pydantic model, not {type(given).__name__}"
        )
    too_deep = ValueError(f"the schema is nested deeper than the limit of {MAX_SCHEMA_DEPTH}")
    try:
        plain = json.loads(_text("json", given)) if isinstance(given, str) else given
        plain = dict(plain) if isinstance(plain, Mapping) else plain
        text = json.dumps(plain, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"the schema is not valid: {error}") from None
    schema = json.loads(_text("the schema", text))
    if not isinstance(schema, dict | bool):
        raise ValueError(f"a JSON schema is an object, not {type(schema).__name__}")
    level: list[Any] = [schema] if isinstance(schema, dict) else []
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        level = [one for some in inner for one in some if isinstance(one, dict | list)]
    if level:
        raise too_deep
    return schema


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {type(value).__name__}")
    if len(value) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"{name} has {len(value):,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}"
        )
    value.encode()  # Names a lone surrogate.
    return value


def _choices(value: object) -> list[str]:
    if isinstance(value, str | Mapping):
        raise TypeError(f"choice must be a list of texts, not {type(value).__name__}")
    choices = [_text("each choice", one) for one in _listed("choice", value)]
    if not choices:
        raise ValueError("choice is empty, so nothing would fit")
    _text("choice", "|".join(choices))
    return choices


def _allowed(value: object) -> list[int] | None:
    tokens = _token_ids(value, "allowed_token_ids")
    if value is not None and not tokens:
        raise ValueError("allowed_token_ids is empty, so nothing could be drawn")
    return tokens or None


def _prediction(value: object) -> str | list[int] | None:
    if isinstance(value, str | None):
        return value
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"prediction must be text or token ids, not {type(value).__name__}")
    return _token_ids(value, "a token id in prediction")


def _processors(value: object) -> list[object]:
    processors = _listed("logits_processors", value)
    for processor in processors:
        if not callable(processor):
            raise TypeError(f"logits_processors must hold functions, not {processor!r}")
    return processors


def _listed(name: str, value: object) -> list[object]:
    if value is not None and not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {value!r}")
    return [] if value is None else list(value)


def _token_ids(value: object, name: str = "stop_token_ids") -> list[int]:
    return [integer(name, token, 0) for token in _listed(name, value)]


def _stop_strings(value: object) -> list[object]:
    strings = _listed("stop", [value] if isinstance(value, str) else value)
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"stop must hold strings, not {string!r}")
        if not string:
            raise ValueError("stop must not hold an empty string")
    return strings


def _biases(value: object) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not {value!r}")
    return {
        integer("a token id in logit_bias", token, 0): number(
            "logit_bias", bias, -MAX_BIAS, MAX_BIAS
        )
        for token, bias in value.items()
    }


def check_confidence(confidence: object) -> float:
    """Of a vote. At 1 every sample is drawn."""
    return number("confidence", confidence, high=1, above=0)

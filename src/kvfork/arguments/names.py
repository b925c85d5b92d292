"""What to say about a name that is not known."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_LONGEST = 200  # Comparing takes quadratic time.
_MEMORY = "use kv_memory, such as '2GiB'"
_LEAVE_OUT = "leave it out"

# Names from vLLM that mean something else here, or nothing.
VLLM_NAMES: Mapping[str, str] = {
    "add_generation_prompt": "put it in chat_template_kwargs",
    "bad_words": "use logits_processors",
    "detokenize": _LEAVE_OUT,
    "enable_prefix_caching": "use prefix_cache",
    "enforce_eager": _LEAVE_OUT,
    "get_tokenizer": "use llm.tokenizer",
    "gpu_memory_utilization": _MEMORY,
    "guided_decoding": "use structured_outputs",
    "kv_cache_dtype": "use kv_dtype",
    "kv_cache_memory_bytes": _MEMORY,
    "logprobs": "use top_logprobs; the drawn tokens' are always in token_logprobs",
    "lora_request": "use llm.load_lora, and SamplingParams(lora=name)",
    "max_num_batched_tokens": "use max_batch_tokens",
    "messages": "use conversations",
    "prompt": "use prompt_token_ids",
    "prompt_logprobs": "use llm.logprobs",
    "prompt_token_ids": "give the ids as the prompt",
    "reset_prefix_cache": "use llm.release_cache",
    "sampling_params": "use params",
    "seed": "give it to SamplingParams",
    "sequences": "use outputs",
    "sleep": "use llm.release_cache",
    "swap_space": _MEMORY,
    "tensor_parallel_size": _LEAVE_OUT,
    "trust_remote_code": _LEAVE_OUT,
    "use_beam_search": "use llm.beam_search",
    "use_tqdm": "use progress",
    "wake_up": _LEAVE_OUT,
}


def near_match(name: object, known: Iterable[object]) -> str | None:
    """In any letter case."""
    spellings = {str(one).casefold()[:_LONGEST]: str(one) for one in known}
    found = get_close_matches(str(name).casefold()[:_LONGEST], spellings, 1, 0.75)
    return spellings[found[0]] if found else None


def suggestion(name: object, known: Iterable[object]) -> str:
    """The end of an error's message, which may be empty."""
    match = near_match(name, known)
    return f" (did you mean {match!r}?)" if match not in (None, name) else ""


def advice(name: str, known: Iterable[str]) -> str:
    """`suggestion`, for a name that may be vLLM's."""
    if name in VLLM_NAMES:
        return f". It is vLLM's name: {VLLM_NAMES[name]}, or import from kvfork.compat.vllm"
    return suggestion(name, known)


def _check_names(called: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise TypeError(
                f"{called}() got an unexpected keyword argument {name!r}{advice(name, known)}"
            )


def advising(function: F) -> F:
    """Adds advice to the error for an unknown keyword argument."""
    known = inspect.signature(function).parameters
    called = function.__qualname__.removesuffix(".__init__").removeprefix("Base")

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_names(called, kwargs, known)
        return function(*args, **kwargs)

    @wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await checked(*args, **kwargs)

    return cast(F, awaited if inspect.iscoroutinefunction(function) else checked)


class Advising:
    """Its error for an unknown attribute has advice."""

    if not TYPE_CHECKING:  # Or every name would pass for an attribute.

        def __getattr__(self, name: str) -> None:
            known = () if name.startswith("_") else dir(self)
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {name!r}{advice(name, known)}"
            )


class AdvisingParams(Advising):
    """A dataclass whose error for an unknown field has advice too."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __new__(cls, *_: Any, **fields: Any) -> Self:
        _check_names(cls.__name__, fields, cls.__dataclass_fields__)
        return super().__new__(cls)

"""transformers' own decoding loops, on a stand-in for the model that runs on shared blocks."""

import inspect
from contextlib import closing
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from transformers.modeling_outputs import CausalLMOutput

from kvfork.arguments.sizes import parse_bytes
from kvfork.client.client import LocalClient
from kvfork.compat.transformers.options import check_options, count_padding
from kvfork.compat.transformers.rows import Rows
from kvfork.compat.transformers.warpers import narrow_early
from kvfork.loading.loader import LoadOptions, load
from kvfork.scheduler.closed_form import blocks_for

BLOCK_SIZE = 16


def hf_generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    *,
    backend: str = "auto",
    kv_memory: int | str | None = None,
    quantization: str | None = None,
    kv_dtype: str = "auto",
    **model_kwargs: Any,
) -> Any:
    """Pass it to `generate` as `custom_generate`. See docs/migrating.md.

    Each call copies the weights anew: an optimiser can change them without leaving a trace.
    """
    streamer = _streamer_of_caller()
    try:
        return _generate(
            model, input_ids, logits_processor, stopping_criteria, generation_config, streamer,
            model_kwargs, backend, kv_memory, quantization, kv_dtype,
        )  # fmt: skip
    except BaseException:
        if streamer is not None:
            streamer.end()  # Or its reader would wait for ever.
        raise


def _streamer_of_caller() -> Any:
    """`generate` gives its streamer the prompt, and then hands it to no custom function."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(GenerationMixin.generate).__code__:
        frame = frame.f_back
    return frame and frame.f_locals.get("streamer")


def _generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    config: Any,
    streamer: Any,
    model_kwargs: dict[str, Any],
    backend: str,
    kv_memory: int | str | None,
    quantization: str | None,
    kv_dtype: str,
) -> Any:
    if streamer is not None and config.num_beams > 1:
        raise ValueError("a streamer does not go with beams, which are known only at the end")
    check_options(model.config.model_type, config, model_kwargs)
    padding = count_padding(input_ids, model_kwargs)
    prompts = {tuple(row[skip:]) for row, skip in zip(input_ids.tolist(), padding, strict=True)}
    new = config.max_length - input_ids.shape[1]
    options = LoadOptions(
        device=str(model.device),
        backend=backend,
        threads=torch.get_num_threads(),
        block_size=BLOCK_SIZE,
        kv_memory=None if kv_memory is None else parse_bytes("kv_memory", kv_memory),
        quantization=quantization,
        kv_dtype=kv_dtype,
        hashed=False,
        most_blocks=sum(blocks_for(len(prompt), BLOCK_SIZE) for prompt in prompts)
        + len(input_ids) * (blocks_for(new, BLOCK_SIZE) + 1),
        most_states=2 * len(input_ids),  # Beams write theirs while their parents' are held.
    )
    with closing(LocalClient(load(model, options))) as client:
        for prompt in prompts:
            client.limits.check_length(len(client.tokenizer.check(prompt)), new)
        rows = Rows(client, padding, _final_tokens(config, stopping_criteria))
        decode = type(model)._beam_search if config.num_beams > 1 else type(model)._sample
        return decode(
            _stand_in(model, rows),
            input_ids,
            logits_processor=narrow_early(logits_processor),
            stopping_criteria=stopping_criteria,
            generation_config=_without_cache(config),
            use_cache=False,
            **({} if streamer is None else {"streamer": streamer}),
        )


def _stand_in(model: Any, rows: Rows) -> Any:
    """A shallow copy, so that the user's model is not touched."""
    stand_in = copy(model)
    stand_in._compiled_call_impl = None
    stand_in.prepare_inputs_for_generation = lambda input_ids, **_: {"input_ids": input_ids}
    stand_in._update_model_kwargs_for_generation = lambda _, model_kwargs, **__: model_kwargs

    def forward(input_ids: Tensor, **_: Any) -> CausalLMOutput:
        logits: Any = rows.logits(input_ids)[:, None]
        return CausalLMOutput(logits=logits)

    stand_in.forward = forward
    return stand_in


def _without_cache(config: Any) -> Any:
    config = copy(config)
    config.prefill_chunk_size = None  # The engine has chunks of its own.
    return config


def _final_tokens(config: Any, criteria: StoppingCriteriaList) -> frozenset[int]:
    """Tokens after which a row is padded, and nobody reads its logits."""
    if config.num_beams > 1 or config.output_scores or config.output_logits:
        return frozenset()
    ends = (one.eos_token_id for one in criteria if type(one) is EosTokenCriteria)
    return frozenset(token for tokens in ends for token in tokens.flatten().tolist())

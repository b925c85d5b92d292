"""Top-k and top-p with the results of transformers, without its sort of the whole vocabulary."""

import math
from typing import Any

from transformers import LogitsProcessor, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper


def narrow_early(processors: LogitsProcessorList) -> LogitsProcessorList:
    result = LogitsProcessorList()
    for processor in processors:
        before = result[-1] if result else None
        if (
            type(before) is TopKLogitsWarper
            and type(processor) is TopPLogitsWarper
            and before.filter_value == processor.filter_value == -math.inf
        ):
            result[-1] = _TopKThenTopP(before, processor)
        else:
            result.append(processor)
    return result


class _TopKThenTopP(LogitsProcessor):
    def __init__(self, top_k: TopKLogitsWarper, top_p: TopPLogitsWarper) -> None:
        self._top_k = top_k
        self._top_p = top_p

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        count = self._top_k.top_k
        if count < scores.shape[1]:
            best, tokens = scores.topk(count + 1)
            if not ((best[:, -1] == best[:, -2]) & best[:, -1].isfinite()).any():  # Ties stay.
                kept = self._top_p(input_ids, best[:, :count])
                return scores.new_full(scores.shape, -math.inf).scatter_(1, tokens[:, :count], kept)
        return self._top_p(input_ids, self._top_k(input_ids, scores))

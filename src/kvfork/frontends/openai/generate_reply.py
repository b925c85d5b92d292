"""The choices of vLLM's `/inference/v1/generate`, which are token ids."""

import math

from kvfork.frontends.openai.call import Part
from kvfork.frontends.openai.choices import OnePromptReply, ranked, scored_tokens
from kvfork.frontends.openai.replies import Json
from kvfork.outputs import Delta, Output
from kvfork.sampling.metadata import ScoredToken


class GenerateReply(OnePromptReply):
    id_prefix, whole_object, chunk_object = "generate-tokens", "tokens", "tokens"

    def _naming(self, kind: str) -> Json:
        return {"request_id": self.id, "output_mode": kind}

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        scored, listed = scored_tokens(new), self.call.top_logprobs
        return {
            "token_ids": new.token_ids,
            "stop_reason": new.stop_reason,
            "logprobs": None
            if listed is None
            else {"content": [_entry(one, listed) for one in scored]},
            "sampling_mask": [*map(_mask, scored)] if self.call.masks else None,
            "routed_experts": None,
        }


def _entry(scored: ScoredToken, count: int) -> Json:
    listed = [
        {"token_id": token, "logprob": logprob, "rank": rank}
        for token, logprob, rank in ranked(scored, count)
    ]
    return listed[0] | {"top_logprobs": listed}


def _mask(scored: ScoredToken) -> list[int]:
    chosen, _, top = scored
    return sorted({chosen, *(token for token, logprob in top.items() if logprob > -math.inf)})

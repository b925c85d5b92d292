"""The choices of a completion."""

from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.choices import LOWEST_LOGPROB, ChoicesReply, cut, scored_tokens
from kvfork.frontends.openai.offsets import Offsets
from kvfork.frontends.openai.protocol import Body
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.spelling import Spelling
from kvfork.outputs import Delta, Output
from kvfork.sampling.metadata import ScoredToken


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: ApiCall, body: Body, spelling: Spelling, model: str) -> None:
        super().__init__(call, body, spelling, model)
        self._offsets: dict[int, Offsets] = {}
        self._echoes: dict[Part, Json] = {}
        self._of_prompts: dict[Part, Json] = {}

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        echo = (part.echo or "") if first else ""
        if part not in self._of_prompts:
            self._of_prompts[part] = self._prompt_logprobs(part)
        content: Json = {"text": echo + new.text, **self._of_prompts[part]}
        if first and self._with_ids:
            content["prompt_token_ids"] = part.tokens
        if self.call.top_logprobs is None:
            return content
        before: Json = {}
        if first:
            self._offsets[index] = Offsets(self._spelling, len(echo))
        if first and part.scores and part.echo is not None:
            if part not in self._echoes:
                scores = cut(part.scores.scores[0], self.call.top_logprobs)
                self._echoes[part] = self._echo_logprobs(part, scores)
            before = self._echoes[part]
        skip = self.call.params.skip_special_tokens
        offsets = self._offsets[index].of_sample(new.token_ids, skip_special_tokens=skip)
        logprobs = self._logprobs(scored_tokens(new), offsets)
        logprobs = {name: before.get(name, []) + values for name, values in logprobs.items()}
        return content | {"logprobs": logprobs}

    def _logprobs(self, scored: list[ScoredToken], offsets: list[int]) -> Json:
        return {
            "tokens": [self._label(token) for token, _, _ in scored],
            "token_logprobs": [max(logprob, LOWEST_LOGPROB) for _, logprob, _ in scored],
            "top_logprobs": list(map(self._alternatives, scored)),
            "text_offset": offsets,
        }

    def _echo_logprobs(self, part: Part, scores: list[ScoredToken]) -> Json:
        """Of the prompt, whose first token has no logprob. All its choices repeat them."""
        scored = [(part.tokens[0], 0.0, {}), *scores]
        offsets = Offsets(self._spelling).of_prompt(part.tokens, part.echo or "")
        logprobs = self._logprobs(scored, offsets)
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs

    def _alternatives(self, scored: ScoredToken) -> dict[str, float]:
        """The likeliest tokens, and always the chosen one, which keeps its spelling."""
        chosen, chosen_logprob, top = scored
        owners, labelled = {self._label(chosen): chosen}, {}
        for token, logprob in (top | {chosen: chosen_logprob}).items():
            if owners.setdefault(label := self._label(token), token) != token:
                label = f"token_id:{token}"
            labelled[label] = max(logprob, LOWEST_LOGPROB)
        return labelled

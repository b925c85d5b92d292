"""One continuation being drawn: its tokens, its text, and when it stops."""

from kvfork.engine import seeds
from kvfork.engine.loop import TokenSequence
from kvfork.engine.rules import Rules
from kvfork.outputs import Delta, FinishReason, Output
from kvfork.sampling.draw import Draw, Pick
from kvfork.text.incremental import Continuation, find_stop, safe_length


class Sample:
    def __init__(self, rules: Rules, before: TokenSequence, path: seeds.Path, index: int) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._rules = rules
        self._key = seeds.stream_key(path, rules.params.seed)
        self._top_logprobs: list[dict[int, float]] = []
        self._continuation = Continuation(rules.codec, before.tokens)
        self._streamed_tokens = self._streamed_text = 0

    def draw(self, sequence: TokenSequence, row: int) -> Draw:
        uniform, rules = seeds.uniform(self._key, sequence.length), self._rules
        return Draw(row, uniform, *rules.settings, None, rules.edits(sequence, self.tokens))

    def accept(self, pick: Pick) -> None:
        token, logprob, top = pick
        rules, params, continuation = self._rules, self._rules.params, self._continuation
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if params.top_logprobs:
            self._top_logprobs.append(dict(top))

        known, stops = len(continuation.text), token in rules.stop_tokens
        if stops:
            self.finish_reason = "stop"
            self.stop_reason = rules.stop_reasons.get(token)
        elif len(self.tokens) == rules.max_tokens:
            self.finish_reason = "length"
        if not stops or (params.include_stop_str_in_output and self.stop_reason is not None):
            continuation.push(token)
        if self.finish_reason:
            continuation.flush()

        may_stop = params.stop and len(self.tokens) >= params.min_tokens
        if may_stop and (found := find_stop(continuation.text, known, params.stop)):
            start, stop = found
            self.finish_reason, self.stop_reason = "stop", stop
            end = start + len(stop) if params.include_stop_str_in_output else start
            continuation.text = continuation.text[:end]

    def delta(self) -> Delta:
        text, first = self._continuation.text, self._streamed_tokens
        end = len(text) if self.finish_reason else safe_length(text, self._rules.params.stop)
        new_text = text[self._streamed_text : end]
        self._streamed_tokens, self._streamed_text = len(self.tokens), end
        return Delta(
            index=self.index,
            text=new_text,
            token_ids=self.tokens[first:],
            token_logprobs=self.logprobs[first:],
            top_logprobs=self._top_logprobs[first:],
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )

    def output(self) -> Output:
        assert self.finish_reason
        return Output(
            index=self.index,
            text=self._continuation.text,
            token_ids=self.tokens,
            token_logprobs=self.logprobs,
            top_logprobs=self._top_logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )

"""One continuation being drawn: its tokens, its text, and when it stops."""

from collections.abc import Iterable

from kvfork.outputs import Delta, FinishReason, Output
from kvfork.sampling import seeds
from kvfork.sampling.cursor import Cursor, ShapeError
from kvfork.sampling.draw import Draw, Pick
from kvfork.sampling.penalties import Penalties
from kvfork.sampling.processors import Processing
from kvfork.sampling.rules import Rules
from kvfork.text.incremental import Detokenizer, past_the_start
from kvfork.text.tokens import Tokens


class Sample:
    def __init__(
        self,
        rules: Rules,
        before: Tokens,
        path: seeds.Path,
        index: int,
        cursor: Cursor | None = None,
    ) -> None:
        """`cursor` is a branch's, whose shape outlasts the sample, and so may be stopped within."""
        self.cursor = cursor or rules.shape
        self.index = index
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._rules = rules
        self._start = before.length
        self._key = seeds.stream_key(path, rules.params.seed)
        self._top_logprobs: list[dict[int, float]] = []
        # A shape may need a stop token as text, so under one it is the mask that leaves them out.
        self._banned = rules.stop_tokens if rules.params.min_tokens and not self.cursor else ()
        self._penalties = Penalties(rules, before, self._banned) if rules.edits_logits else None
        self._processing: Processing | None = None
        self._stuck = False
        context = past_the_start(rules.codec, before) if self.cursor else before
        self._detokenizer = Detokenizer(rules.codec, context, rules.params.skip_special_tokens)
        self._pieces: list[str] = []  # Of its text: one for each token, which may be empty.
        self._held = ""  # The text after them, which may yet turn out to start a stop string.
        self._streamed = 0

    def draw(self, row: int) -> Draw:
        uniform = seeds.uniform(self._key, self._start + len(self.tokens))
        edits = self._penalties.edits if self._penalties else None
        rules, params, mask = self._rules, self._rules.params, self._rules.allowed
        if self.cursor:
            mask = rules.mask(self.cursor, len(self.tokens))
            self._stuck = mask is None  # `accept` says so: an error here would fail the whole step.
        if params.logits_processors:
            banned = self._banned if len(self.tokens) < params.min_tokens else ()
            self._processing = Processing(params.logits_processors, self.tokens, mask, banned)
        return Draw(
            row, uniform, *rules.settings, None, edits, mask, self._processing, None, rules.as_vllm
        )

    def accept(self, pick: Pick) -> None:
        token, logprob, top = pick
        rules, params = self._rules, self._rules.params
        if self._stuck:
            raise ShapeError("the shape can go on with none of allowed_token_ids")
        if self._processing and self._processing.error:
            raise self._processing.error
        stops = self._advance(token) if self.cursor else token in rules.stop_tokens
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if params.top_logprobs:
            self._top_logprobs.append(dict(top))
        if self._penalties:
            self._penalties.count(token)

        text = ""
        if stops:
            self.finish_reason = "stop"
            self.stop_reason = rules.stop_reasons.get(token)
        elif self.cursor and self.cursor.complete:
            self.finish_reason = "stop"
        elif len(self.tokens) == rules.max_tokens:
            self.finish_reason = "length"
        if not stops or (
            params.include_stop_str_in_output and (self.stop_reason is not None or rules.as_vllm)
        ):
            text = self._detokenizer.push(token)
        if self.finish_reason:
            text += self._detokenizer.flush()
        self._pieces.append(self._up_to_a_stop(text) if params.stop and not rules.shape else text)

    def abort(self) -> None:
        if not self.finish_reason:
            self._pieces.append(self._held + self._detokenizer.flush())
        self.finish_reason, self.stop_reason = "abort", None

    def delta(self) -> Delta:
        first, self._streamed = self._streamed, len(self.tokens)
        return Delta(
            index=self.index,
            text="".join(self._pieces[first:]),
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
            text="".join(self._pieces),
            token_ids=self.tokens,
            token_logprobs=self.logprobs,
            top_logprobs=self._top_logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )

    def _advance(self, token: int) -> bool:
        """Move on in the shape. True if the token stops the sample, and so is not of its text."""
        before, rules = self.cursor, self._rules
        assert before
        self.cursor = before.after(token)
        if self.cursor is None:
            if not (before.accepting and token in rules.stop_tokens):
                raise ShapeError(f"the shape is too complex to follow: it refused token {token}")
            return True
        if token not in rules.stop_tokens:
            return False
        if self.cursor.complete and token in rules.codec.special_ids:  # The grammar ends with it.
            return True
        pauses = not rules.shape and token in rules.stop_reasons
        return (before.accepting or pauses) and len(self.tokens) >= rules.params.min_tokens

    def _up_to_a_stop(self, new: str) -> str:
        """The text that is now certain."""
        strings, params, text = self._rules.stop_strings, self._rules.params, self._held + new
        may_stop = new and len(self.tokens) >= params.min_tokens
        if may_stop and (found := strings.find(text, len(self._held))):
            start, stop = found
            self.finish_reason, self.stop_reason = "stop", stop
            return text[: start + len(stop) if params.include_stop_str_in_output else start]
        end = len(text) if self.finish_reason else strings.safe_length(text)
        self._held = text[end:]
        return text[:end]


def by_last_token(samples: Iterable[Sample]) -> list[list[Sample]]:
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.tokens[-1], []).append(sample)
    return list(groups.values())

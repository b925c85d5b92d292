"""What one model and one pool allow."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from kvfork.models.classifier import ClassifierSpec
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.sampling.resolved import ResolvedParams, resolve
from kvfork.sampling.seeds import MAX_SEED_DIGITS
from kvfork.structured.compiler import GrammarCompiler
from kvfork.structured.masks import Mask, mask_of
from kvfork.structured.matcher import Matcher
from kvfork.text.reader import ChatPrompt
from kvfork.text.replies.grammar import compile_reply
from kvfork.text.tokenizer import Tokenizer, TooLongError

_SEED_LIMIT = 10**MAX_SEED_DIGITS


@dataclass(frozen=True)
class Limits:
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    context: int
    pool_tokens: int
    # The `kv_memory` that holds so many tokens. Only an engine's own process knows that.
    least_memory: Callable[[int], int] | None
    compiler: GrammarCompiler
    merge: bool = False  # Samples that have drawn the same tokens run as one.
    suppressed: frozenset[int] = frozenset()  # The model's files say that these are never drawn.
    routes: bool = False  # The model can tell which experts a token chose.
    classifier: ClassifierSpec | None = None  # A model that has one gives no logits.

    @cached_property
    def unsuppressed(self) -> Mask | None:
        vocab = self.tokenizer.vocab
        if not self.suppressed:
            return None
        return mask_of(range(vocab), vocab) & ~mask_of(self.suppressed, vocab)

    @property
    def max_length(self) -> int:
        return min(self.context, self.pool_tokens)

    def need_logits(self) -> None:
        if self.classifier:
            raise ValueError(
                "the model has a classification head, and gives no logits of tokens to sample or "
                "score: use rewards, or a server's /classify"
            )

    def need_classifier(self) -> ClassifierSpec:
        if not self.classifier:
            raise ValueError(
                "the model has no classification head: rewards need a model such as "
                "...ForSequenceClassification"
            )
        return self.classifier

    def check_length(self, tokens: int, new: int = 0) -> None:
        if (total := tokens + new) <= self.max_length:
            return
        needs = f"needs {total} tokens" + (f" ({tokens} given and {new} new)" if new else "")
        if total > self.context:
            raise TooLongError(f"{needs}, but the model's context holds {self.context}")
        if not self.least_memory:
            raise TooLongError(
                f"{needs}, but a worker's pool holds {self.pool_tokens}: give more kv_memory"
            )
        raise TooLongError(
            f"{needs}, but the pool holds {self.pool_tokens}: "
            f"kv_memory must be at least {self.least_memory(total):,} bytes"
        )

    def room(self, tokens: int, max_tokens: int | None, min_tokens: int = 0) -> int:
        """How many tokens may follow a prompt."""
        self.check_length(tokens, max_tokens or max(1, min_tokens))
        return max_tokens or self.max_length - tokens

    def stop_tokens(self, params: SamplingParams | BeamSearchParams) -> frozenset[int]:
        self._check_ids("stop_token_ids", params.stop_token_ids)
        eos = (
            () if params.ignore_eos else (t for t in self.eos_token_ids if t < self.tokenizer.vocab)
        )
        return frozenset([*params.stop_token_ids, *eos])

    def resolve(self, params: SamplingParams) -> ResolvedParams:
        self.need_logits()
        if abs(params.seed or 0) >= _SEED_LIMIT:
            raise ValueError(f"seed has more than the limit of {MAX_SEED_DIGITS:,} digits")
        self._check_ids("logit_bias", params.logit_bias or ())
        if params.return_routed_experts and not self.routes:
            raise ValueError("return_routed_experts needs a native family that has experts")
        if params.stop and self.tokenizer.hf is None:
            raise ValueError("stop strings need a tokenizer")
        # Special tokens have no text, so a stop string that spells one stops on its id.
        special = self.tokenizer.special_tokens
        reasons: dict[int, str | int] = {special[s]: s for s in params.stop if s in special}
        reasons |= {token: token for token in params.stop_token_ids}
        stop_tokens = self.stop_tokens(params).union(reasons)
        if params.min_tokens and len(stop_tokens) == self.tokenizer.vocab:
            raise ValueError("min_tokens cannot hold when every token is a stop token")
        if (allowed := params.allowed_token_ids) is not None:
            self._check_ids("allowed_token_ids", allowed)
            if self.suppressed.issuperset(allowed):
                raise ValueError("allowed_token_ids has only tokens that the model suppresses")
            if params.min_tokens and (stop_tokens | self.suppressed).issuperset(allowed):
                raise ValueError(
                    "min_tokens cannot hold when allowed_token_ids are all stop tokens"
                )
        prediction = self._predicted(params.prediction or ())
        return resolve(params, self.tokenizer, stop_tokens, reasons, self.unsuppressed, prediction)

    def grammar(self, params: SamplingParams | BeamSearchParams) -> Matcher | None:
        """It may have to be compiled, so this is not for an event loop or the engine's thread."""
        grammar = params.structured_outputs
        return self.compiler.compile(grammar, params.cache_salt) if grammar else None

    def for_reply(
        self, chat: ChatPrompt | None, params: SamplingParams | BeamSearchParams
    ) -> tuple[ChatPrompt | None, Matcher | None]:
        """In a chat, the grammar is that of a whole reply: reasoning, then an answer or calls."""
        if not (chat and (chat.use.enforced or params.structured_outputs)):
            return chat, self.grammar(params)
        given, spelling = params.structured_outputs, self.compiler.prepare()
        compile_ = partial(self.compiler.compile, cache_salt=params.cache_salt)
        grammar = compile_reply(chat.form, chat.stage, chat.use, given, spelling, compile_)
        return replace(chat, use=replace(chat.use, or_grammar=given is not None)), grammar

    def within_reply(
        self, chat: ChatPrompt, params: SamplingParams, matcher: Matcher | None, said: list[int]
    ) -> Matcher | None:
        """After what a branch has of its reply. Where that leaves the grammar, it starts anew."""
        if not (matcher and said):
            return matcher
        taken, matcher = matcher.follow(said)
        if taken == len(said) and not matcher.complete:
            return matcher
        opened = (
            chat.form.reasoning.open if chat.form.reasoning and chat.stage == "reasoning" else ""
        )
        stage = chat.form.stage(opened + chat.said, opened + chat.said)
        return self.for_reply(replace(chat, stage=stage), params)[1]

    def _predicted(self, prediction: str | Sequence[int]) -> Sequence[int]:
        """No sample could repeat more than the context holds, so the rest is left out."""
        if not isinstance(prediction, str):
            self._check_ids("prediction", prediction)
            return prediction[: self.context]
        if self.tokenizer.hf is None:
            raise ValueError("prediction needs a tokenizer, unless it is token ids")
        try:
            return self.tokenizer.encode_beginning(prediction)[: self.context]
        except ValueError as error:
            raise ValueError(f"prediction: {error}") from None

    def _check_ids(self, name: str, tokens: Iterable[int]) -> None:
        try:
            self.tokenizer.check(list(tokens))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

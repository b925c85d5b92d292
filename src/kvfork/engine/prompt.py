"""What a job goes on from."""

from typing import NamedTuple

from kvfork.engine.job import Action, Fork, Run, Start
from kvfork.engine.sequence import TokenSequence
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.structured.matcher import Matcher
from kvfork.text.reader import ChatPrompt
from kvfork.text.tokens import Tokens, salt_of


class TokenPrompt(NamedTuple):
    """Some tokens, and the sequence of the branch that has them, if any. That does not grow."""

    tokens: Tokens
    parent: TokenSequence | None = None
    matcher: Matcher | None = None  # Of the branch's constraint.
    chat: ChatPrompt | None = None  # If the tokens are a conversation's.

    @staticmethod
    def of(prompt: "list[int] | ChatPrompt | TokenPrompt") -> "TokenPrompt":
        if isinstance(prompt, ChatPrompt):
            return TokenPrompt(prompt.tokens, chat=prompt)
        return prompt if isinstance(prompt, TokenPrompt) else TokenPrompt(Tokens(prompt))

    def scoped(self, cache_salt: str | None, lora: str | None = None) -> "TokenPrompt":
        """With another salt or adapter than its branch's, it has the tokens and no cache."""
        tokens = self.tokens
        salt, lora = salt_of(cache_salt) or tokens.salt, lora or tokens.lora
        if (salt, lora) == (tokens.salt, tokens.lora):
            return self
        return self._replace(tokens=Tokens(tokens.ids(), salt=salt, lora=lora), parent=None)

    def matcher_for(self, params: SamplingParams | BeamSearchParams) -> Matcher | None:
        if self.matcher and params.structured_outputs:
            raise ValueError("the branch has a constraint, so structured_outputs must be None")
        return self.matcher

    @property
    def start(self) -> Start:
        return Start(self.tokens, self.parent)

    def run(self, sequence: TokenSequence) -> Action:
        """For a new sequence that begins with the tokens."""
        return Fork(self.parent, [sequence]) if self.parent else Run(sequence)

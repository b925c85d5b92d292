"""The reply that a branch is in the middle of, which any number of calls may add to."""

from dataclasses import dataclass, replace
from itertools import groupby

from kvfork.engine.limits import Limits
from kvfork.outputs import Output
from kvfork.params import SamplingParams
from kvfork.structured.matcher import Matcher
from kvfork.text.chat import Chat
from kvfork.text.incremental import UNFINISHED, continue_text
from kvfork.text.reader import ChatPrompt
from kvfork.text.tokens import Tokens
from kvfork.text.tools import Json, ToolUse, tool_use


@dataclass(frozen=True, slots=True)
class OpenReply:
    """How far it has been read and followed, so that no `extend` starts from its beginning."""

    read: ChatPrompt  # Up to a whole character.
    followed: Tokens | None = None
    first: Matcher | None = None  # The grammar of its calls.
    matcher: Matcher | None = None  # Where the `followed` tokens lead in that.

    def message(self, prompt: ChatPrompt, output: Output, params: SamplingParams) -> Json:
        """Of all of it, once `output` has followed the `prompt`."""
        said = prompt.said
        if said.endswith(UNFINISHED):  # The output's text has the character, if it finishes one.
            whole = _read_on(self.read, prompt.tokens.plus(output.token_ids)).said
            said = whole[: len(whole) - len(_marked(prompt, output.token_ids))]
        prompt = replace(prompt, said=said, skip_special_tokens=params.skip_special_tokens)
        return prompt.message(output)


class Replies:
    """Of the branches in one call. What forks have in common is worked out once."""

    def __init__(self, limits: Limits, tool_choice: object, parallel_tool_calls: object) -> None:
        self._limits = limits
        self._choice = tool_choice, parallel_tool_calls
        self._uses: dict[int, tuple[Chat, ToolUse]] = {}  # By `id` of the options that each keeps.
        self._opened: dict[tuple[int, Tokens], ChatPrompt] = {}
        self._grammars: dict[tuple[object, ...], Matcher | None] = {}

    def use(self, chat: Chat) -> ToolUse:
        if id(chat.options) not in self._uses:
            self._uses[id(chat.options)] = chat, tool_use(chat.options.get("tools"), *self._choice)
        return self._uses[id(chat.options)][1]

    def open(
        self, chat: Chat, tokens: Tokens, known: OpenReply | None
    ) -> tuple[ChatPrompt, OpenReply]:
        """A `ValueError` if the tokens are in no turn of the assistant's that could be read."""
        if (start := chat.reply_start) is None:
            raise ValueError(
                "the branch did not begin with a conversation, or ends within a message"
            )
        use = self.use(chat)
        if not (known and _start(known.read) == start and _begins(tokens, known.read.tokens)):
            if (key := (id(chat.options), tokens)) not in self._opened:
                self._opened[key] = chat.prompt(self._limits.tokenizer, tokens, use)
            known = OpenReply(self._opened[key])
        elif use.tools:
            known.read.form.check(use.tools)
        prompt = replace(_read_on(known.read, tokens), use=use)
        return prompt, known if prompt.said.endswith(UNFINISHED) else replace(known, read=prompt)

    def held(self, prompt: ChatPrompt, reply: OpenReply, params: SamplingParams) -> OpenReply:
        """With the matcher that holds its calls to their tools from the prompt's end on."""
        key = id(prompt.use), prompt.stage, params.cache_salt
        if key not in self._grammars:
            self._grammars[key] = self._limits.for_reply(prompt, params)[1]
        first, tokens = self._grammars[key], prompt.tokens
        matcher, done = first, _start(prompt)
        if reply.first is first and reply.followed and _begins(tokens, reply.followed):
            matcher, done = reply.matcher, reply.followed.length
        matcher = self._limits.within_reply(prompt, params, matcher, tokens.ids(done).tolist())
        return OpenReply(reply.read, tokens, first, matcher)


def beside_a_grammar(use: ToolUse) -> ToolUse:
    """One of the user's holds the next tokens, so none can hold the calls."""
    if use.required:
        raise ValueError("tool_choice cannot force a call under a constraint or structured_outputs")
    tools = {name: replace(tool, strict=False) for name, tool in use.tools.items()}
    return replace(use, tools=tools)


def _start(prompt: ChatPrompt) -> int:
    return prompt.tokens.length - prompt.said_tokens


def _begins(tokens: Tokens, beginning: Tokens) -> bool:
    return tokens.common(beginning) == beginning.length


def _read_on(prompt: ChatPrompt, tokens: Tokens) -> ChatPrompt:
    """To the end of `tokens`, which begin with its own."""
    if not (new := tokens.ids(prompt.tokens.length).tolist()):
        return prompt
    said, count = prompt.said + _marked(prompt, new), prompt.said_tokens + len(new)
    return replace(prompt, tokens=tokens, said=said, said_tokens=count)


def _marked(prompt: ChatPrompt, tokens: list[int]) -> str:
    """The text of tokens that follow the prompt's, with the markers that are special tokens."""
    markers, before, pieces = prompt.hidden_markers, prompt.tokens, list[str]()
    for hidden, some in groupby(tokens, markers.__contains__):
        run = list(some)
        if hidden:
            pieces += map(markers.__getitem__, run)
        else:
            pieces.append(continue_text(prompt.tokenizer, before, run))
        before = before.plus(run)
    return "".join(pieces)

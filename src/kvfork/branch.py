"""A sequence that users fork, grow and rewind."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

from kvfork.arguments.checks import integer
from kvfork.client import inputs
from kvfork.client.client import Client
from kvfork.client.forest import BranchState, Node
from kvfork.client.open_reply import Replies, beside_a_grammar
from kvfork.client.rewards import Unplanted
from kvfork.engine.prompt import TokenPrompt
from kvfork.params import (
    MAX_SAMPLES,
    StructuredOutputsParams,
    check_salt,
    optional_grammar,
    optional_lora,
)
from kvfork.sampling import seeds
from kvfork.text.chat import Chat
from kvfork.text.incremental import UNFINISHED, continue_text
from kvfork.text.reader import chat_prompt
from kvfork.text.tokenizer import Message, Prompt, as_list, is_conversation
from kvfork.text.tokens import salt_of
from kvfork.text.tools import ToolUse

_OWN_OPTIONS = "a branch keeps its own tools and chat template arguments"


class Branch:
    """Made by `LLM.branch` and `Branch.fork`. None of its calls waits for a step.

    While it is in an `extend`, it reads and forks as it was before that call.
    """

    def __init__(self, client: Client, node: Node) -> None:
        self._client = client
        self._node = node

    @property
    def token_ids(self) -> list[int]:
        """Every token, the prompt's too."""
        return self._live().state.tokens.ids().tolist()

    @property
    def token_logprobs(self) -> list[float | None]:
        """Aligned with `token_ids`; None where a token was supplied."""
        return self._live().state.tokens.logprobs()

    @property
    def text(self) -> str:
        tokenizer, tokens = self._client.tokenizer, self.token_ids
        text = tokenizer.decode(tokens)
        # Decoded whole, a cut character may spoil its neighbours.
        return continue_text(tokenizer, [], tokens) if "\ufffd" in text else text

    @property
    def completion_text(self) -> str:
        """The text after the root's prompt."""
        state = self._live().state
        tokens, start = state.tokens, state.prompt_length
        return continue_text(self._client.tokenizer, tokens.cut(start), tokens.ids(start))

    @property
    def finished(self) -> bool:
        """It ended on EOS, and extends to nothing until an append or a rewind."""
        return self._live().state.finished

    @property
    def parent(self) -> "Branch | None":
        """The nearest ancestor that is live: not freed, and still referred to."""
        parent: Branch | None = self._client.forest.parent(self._live())
        return parent

    @property
    def children(self) -> list["Branch"]:
        """The live branches whose `parent` it is, in the order of their forks."""
        return self._client.forest.children(self._live())

    def fork(self, n: int = 1) -> list["Branch"]:
        """n branches equal to this one. It copies no cache and runs no model."""
        n, client = integer("n", n, 1, MAX_SAMPLES), self._client
        return client.forest.fork(self._live(), n, partial(Branch, client))

    def append(self, tokens: Prompt) -> None:
        """Add text (with no BOS) or token ids."""
        node, added = self._live(), self._client.tokenizer.encode(tokens, start=False)
        eos = self._client.limits.eos_token_ids
        self._client.forest.change(node, lambda old: old.spliced(old.tokens.length, added, eos))

    def constrain(self, shape: StructuredOutputsParams | None) -> None:
        """What follows must fit `shape`, until that is complete. None lifts the constraint."""
        node, shape = self._live(), optional_grammar("shape", shape)
        first = self._client.limits.compiler.compile(shape) if shape else None
        self._client.forest.change(node, lambda old: old.constrained(shape, first))

    def append_messages(self, messages: Sequence[Message]) -> None:
        """Close the assistant's turn, add messages, and open its next turn."""

        def with_messages(old: BranchState) -> BranchState:
            keep, added, chat = old.chat.add(self._client.tokenizer, old.tokens, messages)
            if old.matcher and not old.matcher.accepting:
                raise ValueError(
                    "the branch's grammar is not complete: extend it, or constrain(None)"
                )
            new = old.spliced(keep, [])
            new = new.constrained(None, None) if new.constraint else new  # It ends with its turn.
            return replace(new.spliced(keep, added), chat=chat)

        self._client.forest.change(self._live(), with_messages)

    def rewind(self, count: int) -> None:
        """Drop the last `count` tokens. What is drawn next is drawn afresh."""
        count = integer("count", count, 0)

        def rewound(old: BranchState) -> BranchState:
            if count >= (length := old.tokens.length):
                raise ValueError(
                    f"cannot rewind {count} tokens: the branch has {length}, and keeps one"
                )
            path = seeds.follow(old.path, "rewind", count) if count else old.path
            return replace(old.spliced(length - count, []), path=path)

        self._client.forest.change(self._live(), rewound)

    def free(self) -> None:
        """Give its blocks back, and end its part in an `extend`. Its forks are not affected."""
        self._client.forest.free(self._node)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __repr__(self) -> str:
        node = self._node
        state = "freed" if node.freed else f"{node.state.tokens.length} tokens"
        return f"<Branch {'.'.join(map(str, node.place.numbers()))}: {state}>"

    def __reduce__(self) -> str:
        raise TypeError("a Branch cannot be copied or pickled: fork it, or keep its token_ids")

    def _live(self) -> Node:
        if self._node.freed:
            raise ValueError("the branch has been freed")
        return self._node


def nodes_of(client: Client, branches: Branch | Sequence[Branch]) -> list[Node]:
    """What stands behind one of a client's branches, or a list of them."""
    listed = list(branches) if isinstance(branches, list | tuple) else [branches]
    return inputs.each("branch", partial(_node_of, client), listed)


def _node_of(client: Client, branch: object) -> Node:
    if not isinstance(branch, Branch):
        raise TypeError(f"expected a Branch, not {type(branch).__name__}: llm.branch makes one")
    if branch._client is not client:
        raise ValueError("the branch belongs to another LLM")
    return branch._live()


def root_of(
    client: Client,
    prompt: Any,
    options: Mapping[str, Any],
    cache_salt: str | None = None,
    lora: str | None = None,
) -> Branch:
    """Of text, token ids, a conversation, or a branch's tokens."""
    client.check_open()
    client.check_lora(optional_lora(lora))
    salt, tokenizer = salt_of(check_salt(cache_salt)), client.tokenizer
    if is_conversation(prompt):
        tokens, chat = Chat.begin(tokenizer, prompt, options)
    elif isinstance(prompt, Branch):
        state = nodes_of(client, prompt)[0].state
        if options:
            raise ValueError(_OWN_OPTIONS)
        tokens, chat, salt = prompt.token_ids, state.chat, salt or state.tokens.salt
        lora = lora or state.tokens.lora
    else:
        tokens, chat = tokenizer.encode(prompt, start=True), Chat(options)
    return client.forest.plant(tokens, chat, partial(Branch, client), salt, lora)


@contextmanager
def reading(client: Client, prompts: Any) -> Iterator[list[Node]]:
    """For a call that only reads. What is no branch gets one for as long as that takes."""
    with ExitStack() as stack:

        def node_of(prompt: Any) -> Node:
            if not isinstance(prompt, Branch):
                prompt = stack.enter_context(root_of(client, prompt, {}))
            return _node_of(client, prompt)

        yield inputs.each("branch", node_of, _listed(prompts))


def judged(client: Client, prompts: Any) -> list[Node | Unplanted]:
    """What a reward model is given, which may be another model's branches too."""
    client.check_open()
    client.limits.need_classifier()
    tokenizer = client.tokenizer

    def one(prompt: Any) -> Node | Unplanted:
        if isinstance(prompt, Branch) and prompt._client is client:
            return prompt._live()
        salt = None
        if isinstance(prompt, Branch):
            tokens = prompt._live().state.tokens
            ids, salt = tokens.ids().tolist(), tokens.salt
            client.vocabulary.check(prompt._client.tokenizer, ids)
        elif is_conversation(prompt):
            ids = tokenizer.encode_chat(prompt, {})
        else:
            ids = tokenizer.encode_whole(prompt)
        client.limits.check_length(len(ids))
        return Unplanted(ids, salt)

    return inputs.each("branch", one, _listed(prompts))


def tokenized(client: Client, prompt: Any) -> TokenPrompt:
    """Of text, token ids, a conversation or a branch."""
    if isinstance(prompt, Branch):
        return nodes_of(client, prompt)[0].as_prompt()
    tokenizer = client.tokenizer
    if is_conversation(prompt):
        return TokenPrompt.of(chat_prompt(tokenizer, prompt, {}, ToolUse({})))
    return TokenPrompt.of(tokenizer.encode(prompt, start=True))


class Conversations:
    """What `chat` is given: one conversation or branch, or a list of them."""

    def __init__(
        self, client: Client, given: Any, options: Mapping[str, Any], replies: Replies
    ) -> None:
        self.batch = [given] if isinstance(given, Branch) else inputs.conversations(given)
        self._client, self._options, self._replies = client, options, replies
        branches = [one for one in self.batch if isinstance(one, Branch)]
        # As they are now, though their prompts may be made later, on another thread.
        self._states = dict(
            zip(branches, (n.state for n in nodes_of(client, branches)), strict=True)
        )
        self._plain = Chat({"tools": options.get("tools")})
        chats = [state.chat for state in self._states.values()]
        chats += [] if branches and len(branches) == len(self.batch) else [self._plain]
        self.forces_calls = any(replies.use(chat).enforced for chat in chats)

    def prompt(self, one: Any) -> TokenPrompt:
        if not isinstance(one, Branch):
            use = self._replies.use(self._plain)
            return TokenPrompt.of(chat_prompt(self._client.tokenizer, one, self._options, use))
        state = self._states[one]
        if any(state.chat.options.get(name) != value for name, value in self._options.items()):
            raise ValueError(_OWN_OPTIONS)
        if state.finished:
            raise ValueError("the branch's reply has ended: append_messages, or rewind it")
        chat, _ = self._replies.open(state.chat, state.tokens, state.reply)
        use = beside_a_grammar(chat.use) if state.matcher else chat.use
        chat = replace(chat, use=use, said=chat.said.removesuffix(UNFINISHED))
        return one._node.as_prompt(state)._replace(chat=chat)


def tokenized_each(client: Client, prompts: Any) -> list[TokenPrompt]:
    return inputs.each("prompt", partial(tokenized, client), _listed(prompts))


def _listed(prompts: Any) -> Sequence[Any]:
    """From one prompt, or a list of them."""
    prompts = [prompts] if isinstance(prompts, dict) else as_list(prompts)
    if not isinstance(prompts, str | list | tuple | Branch):
        raise TypeError(f"prompts must be text, a Branch or a list, not {type(prompts).__name__}")
    if (
        isinstance(prompts, str | Branch)
        or (is_conversation(prompts) and "role" in prompts[0])
        or (prompts and all(isinstance(prompt, Integral) for prompt in prompts))
    ):
        return [prompts]
    return prompts

"""The call that grows branches."""

from dataclasses import replace
from typing import Any

from kvfork.client import inputs
from kvfork.client.calls import ResultCall
from kvfork.client.forest import BranchState, Forest, Node, descendants_first
from kvfork.client.jobs import Jobs
from kvfork.client.open_reply import OpenReply, Replies, beside_a_grammar
from kvfork.engine.call import Call
from kvfork.engine.jobs.extend import ExtendJob, Growth
from kvfork.outputs import Output
from kvfork.params import SamplingParams, samples_drawn
from kvfork.sampling import seeds
from kvfork.sampling.sample import Sample, SampleGroup
from kvfork.text.reader import ChatPrompt
from kvfork.text.tokens import salt_of

_Opened = tuple[ChatPrompt, OpenReply] | None


class ExtendCall(ResultCall[list[Output]]):
    """Its branches are locked while it runs, and get their new tokens only when it returns."""

    def __init__(self, forest: Forest, nodes: list[Node], params: Any, replies: Replies) -> None:
        if len(set(nodes)) < len(nodes):
            raise ValueError("a branch appears twice in the call: fork it to extend it twice")
        Call.__init__(self, ())
        self._forest = forest
        self._nodes = nodes
        self._params = inputs.one_each(params, len(nodes), SamplingParams)
        # Now, since `begin` may run on an event loop.
        self._grammars = inputs.each("branch", forest.limits.grammar, self._params)
        self._replies = replies
        self._opened: dict[Node, tuple[BranchState, _Opened]] = {}
        if forces_calls(nodes, replies):
            inputs.each("branch", self._open, nodes, self._params)
        self._maker = Jobs(forest.limits)
        self._parts: list[tuple[Growth, seeds.Path]] = []
        self._before: dict[Node, BranchState] = {}  # Of those that it has locked.

    def begin(self) -> None:
        nodes = self._nodes
        self._parts = inputs.each("branch", self._prepare, nodes, self._params, range(len(nodes)))
        growths = [self._parts[index][0] for index in descendants_first(nodes)]
        growths = [growth for growth in growths if not growth.sample.finish_reason]
        groups = _alike(growths) if self._forest.limits.merge else [[one] for one in growths]
        self.jobs = [ExtendJob(group) for group in groups]

    def result(self) -> list[Output]:
        outputs, eos = [], self._forest.limits.eos_token_ids
        for node, params, (growth, path) in zip(
            self._nodes, self._params, self._parts, strict=True
        ):
            prompt, reply = self._opened[node][1] or (None, None)
            output = growth.output(aborted=(freed := node.freed))
            if growth.after and output.token_ids and not freed:
                finished = not params.ignore_eos and output.token_ids[-1] in eos
                constraint = node.state.constraint
                if constraint and constraint.matcher:
                    constraint = constraint.moved(growth.matcher(), growth.after.length)
                    finished = finished and not constraint.matcher
                node.state = replace(
                    node.state,
                    tokens=growth.after,
                    path=path,
                    finished=finished,
                    constraint=constraint,
                    reply=reply,
                )
            if prompt and reply:
                output = replace(output, message=reply.message(prompt, output, params))
            outputs.append(output)
        self._unlock()
        return outputs

    def undo(self) -> None:
        for node, state in self._before.items():
            self._forest.restore(node, state)
        self._before = {}
        self._unlock()

    def _unlock(self) -> None:
        for node in self._nodes:
            self._forest.unlock(node, self)

    def _prepare(self, node: Node, params: SamplingParams, index: int) -> tuple[Growth, seeds.Path]:
        if samples_drawn(params) != 1:
            raise ValueError("n and best_of must be 1 here: fork the branch for more samples")
        if salt_of(params.cache_salt) not in (None, node.state.tokens.salt):
            raise ValueError("cache_salt is not the branch's own: give it to llm.branch")
        if params.lora not in (None, node.state.tokens.lora):
            raise ValueError("lora is not the branch's own: give it to llm.branch")
        self._forest.lock(node, self)
        limits, state = self._forest.limits, node.state
        length, self._before[node] = state.tokens.length, state
        if state.finished:
            room = 0
        elif params.max_tokens is None:
            room = limits.max_length - length
        else:
            room = min(params.max_tokens, limits.context - length)
            limits.check_length(length, room)
        # Two roots of one prompt have one path, and must not sample the same tokens.
        [repeats] = self._maker.numbering.take(state.path, params.seed)
        path = seeds.follow(state.path, "repeat", repeats) if repeats else state.path
        resolved, constraint = self._maker.resolve(params), node.as_prompt().matcher_for(params)
        opened = self._open(node, params)
        if opened and opened[0].use.enforced:
            constraint = opened[1].matcher
        group = SampleGroup(resolved, state.tokens, room, self._grammars[index], constraint)
        sample = Sample(group, path, index)
        if not room:
            sample.finish_reason = "stop" if state.finished else "length"
        return Growth(node.sequence, state.tokens, sample), path

    def _open(self, node: Node, params: SamplingParams) -> _Opened:
        state = node.state
        if node not in self._opened or self._opened[node][0] is not state:
            self._opened[node] = state, self._reply_of(state, params)
        return self._opened[node][1]

    def _reply_of(self, state: BranchState, params: SamplingParams) -> _Opened:
        use = self._replies.use(state.chat)
        try:
            prompt, reply = self._replies.open(state.chat, state.tokens, state.reply)
        except ValueError as error:
            if use.required:
                raise ValueError(f"tool_choice cannot force a call: {error}") from None
            return None  # Its user may well read the text for themselves.
        if not use.enforced:
            return prompt, reply
        if state.matcher or params.structured_outputs:
            return replace(prompt, use=beside_a_grammar(prompt.use)), reply
        return prompt, self._replies.held(prompt, reply, params)


def forces_calls(nodes: list[Node], replies: Replies) -> bool:
    """Their tools then have grammars to compile."""
    chats = [node.state.chat for node in nodes]
    return any(use.enforced for use in inputs.each("branch", replies.use, chats))


def _alike(growths: list[Growth]) -> list[list[Growth]]:
    """Grouped by salt, adapter and tokens, of which those shared by descent are not read."""
    by_end: dict[object, list[Growth]] = {}
    for growth in growths:
        before, length = growth.before, growth.before.length
        last = before.ids(length - 1)[0]
        by_end.setdefault((before.salt, before.lora, length, last), []).append(growth)
    keys: dict[Growth, object] = {}
    for end, some in by_end.items():
        start = min(some[0].before.common(growth.before) for growth in some)
        rests = {tokens: tokens.ids(start).tobytes() for tokens in {one.before for one in some}}
        keys |= {growth: (end, rests[growth.before]) for growth in some}
    groups: dict[object, list[Growth]] = {}
    for growth in growths:
        groups.setdefault(keys[growth], []).append(growth)
    return list(groups.values())

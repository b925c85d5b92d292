"""The choices of a chat completion."""

from collections import Counter

from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.choices import OnePromptReply, logprob_entries, scored_tokens
from kvfork.frontends.openai.protocol import ChatBody
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.spelling import Spelling
from kvfork.outputs import Delta, Output
from kvfork.text.reader import Reader
from kvfork.text.replies.events import Arguments, CallBegun, CallEnded, Content, Reasoning


class ChatReply(OnePromptReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: ApiCall, body: ChatBody, spelling: Spelling, model: str) -> None:
        super().__init__(call, body, spelling, model)
        self._with_reasoning = body.include_reasoning is not False
        self._readers: dict[int, Reader] = {}
        self._calls = Counter[int]()  # That each choice has begun.
        self._called: set[int] = set()  # The choices with a call that is well formed.

    def chunk(self, part: Part, delta: Output | Delta) -> str:
        empty: Json = {"index": delta.index, "logprobs": None}
        before: list[Json] = []
        after: list[Json] = []
        if delta.index not in self._begun:
            # The role comes alone: the official client counts a first chunk's logprobs twice.
            content = None if part.chat and part.chat.use.tools else ""  # Calls come with none.
            role = {"role": "assistant", "content": content, "refusal": None}
            before.append(empty | {"delta": role, "finish_reason": None})
        choice = self._choice(part, delta)
        if choice["finish_reason"] and "tool_calls" in choice["delta"]:
            # That client takes a call for done only in a later chunk.
            after.append(empty | {"delta": {}, "finish_reason": choice["finish_reason"]})
            choice["finish_reason"] = None
        return "".join(self._chunk([one], None) for one in (*before, choice, *after))

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        fields = self._fields(part, new)
        content: Json = {"delta": fields}
        if not self.call.stream:
            content = {"message": {"role": "assistant", "content": None, "refusal": None} | fields}
        if new.index in self._called and new.finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        if self.call.top_logprobs is not None:
            entries = logprob_entries(scored_tokens(new), self._spelling, self.call.tokens_as_ids)
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _fields(self, part: Part, new: Output | Delta) -> Json:
        """What the message has gained."""
        if not part.chat:
            return {"content": new.text}
        if (index := new.index) not in self._readers:
            self._readers[index] = Reader(part.chat)
        fields: Json = {}
        calls: list[Json] = []
        for event in self._readers[index].read(new):
            match event:
                case Content(text):
                    fields["content"] = fields.get("content", "") + text
                case Reasoning(text) if self._with_reasoning:
                    # vLLM's name for it, and DeepSeek's.
                    thought = fields.get("reasoning", "") + text
                    fields["reasoning"] = fields["reasoning_content"] = thought
                case CallBegun(identifier, name):
                    function = {"name": name, "arguments": ""}
                    calls.append({"id": identifier, "type": "function", "function": function})
                    self._calls[index] += 1
                case Arguments(text):
                    calls = calls or [{"function": {"arguments": ""}}]
                    calls[-1]["function"]["arguments"] += text
                case CallEnded(arguments) if arguments is not None:
                    self._called.add(index)
        for number, call in enumerate(calls, self._calls[index] - len(calls)):
            call |= {"index": number} if self.call.stream else {}
        fields |= {"tool_calls": calls} if calls else {}
        if not fields.keys() - {"content"} and not part.chat.use.tools:
            fields.setdefault("content", "")  # Simple clients join every chunk's.
        if new.finish_reason and index not in self._called:
            fields.setdefault("content", "")
        return fields

"""The sampling engine's public face."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from numbers import Integral
from typing import Any, Self, TypeVar

from torch import nn
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from kvfork.branch import Branch, Forest, Node
from kvfork.core.checks import flag, integer, number
from kvfork.core.scheduler import Scheduler
from kvfork.core.sizes import parse_bytes
from kvfork.engine import seeds
from kvfork.engine.beam import BeamSearch
from kvfork.engine.extension import Extension
from kvfork.engine.loop import Engine, Job
from kvfork.engine.request import Request
from kvfork.engine.rules import Limits
from kvfork.engine.sample import Sample
from kvfork.engine.scoring import Scoring
from kvfork.loader import LoadOptions, load
from kvfork.outputs import Delta, Output, Result, Stats
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.text.chat import Chat, Turn
from kvfork.text.codec import Codec, Message, Prompt, as_list, is_conversation
from kvfork.tree import Tree, draw_tree
from kvfork.weights.update import NamedTensors

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model and its pool of blocks. See docs/api.md."""

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module = DEFAULT_MODEL,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        dtype: str = "auto",
        device: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
        block_size: int = 16,
        kv_memory: int | str | None = None,
        num_blocks: int | None = None,
        max_batch_tokens: int = 512,
        prefix_cache: bool = True,
        share: bool = True,
    ) -> None:
        if not isinstance(model, str | os.PathLike | nn.Module):
            raise TypeError(
                f"model must be a hub id, a folder or a loaded model, not {type(model).__name__}"
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
            raise TypeError(f"tokenizer must be a loaded tokenizer, not {type(tokenizer).__name__}")
        if kv_memory is not None and num_blocks is not None:
            raise ValueError("give kv_memory or num_blocks, not both")
        settings = LoadOptions(
            dtype=str(dtype).removeprefix("torch."),
            device=str(device),
            backend=backend,
            threads=None if threads is None else integer("threads", threads, 1, 1024),
            block_size=integer("block_size", block_size, 1, 1 << 16),
            kv_memory=None if kv_memory is None else parse_bytes("kv_memory", kv_memory),
            num_blocks=None if num_blocks is None else integer("num_blocks", num_blocks, 1),
        )
        max_batch_tokens = integer("max_batch_tokens", max_batch_tokens, 1, 1 << 20)
        share, prefix_cache = flag("share", share), flag("prefix_cache", prefix_cache)

        loaded = load(model, settings)
        scheduler = Scheduler(
            loaded.num_blocks,
            settings.block_size,
            max_batch_tokens,
            share=share,
            prefix_cache=prefix_cache,
        )
        self.backend = loaded.runner.backend.name
        self.tokenizer = loaded.tokenizer if tokenizer is None else tokenizer
        self._codec = Codec(self.tokenizer, loaded.vocab)
        slots = loaded.num_blocks * settings.block_size
        self._limits = Limits(self._codec, loaded.eos_token_ids, loaded.context, slots)
        self._layout = loaded.checker
        self._engine = Engine(loaded.runner, scheduler)
        self._forest = Forest(self._engine, self._limits)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, progress: bool = True
    ) -> list[Result]:
        """Sample continuations of each prompt, all in one batch."""
        tokens = self._encode_all(prompts)
        each = _one_each(params, len(tokens), SamplingParams)
        numbered = Counter[tuple[seeds.Path, int | None]]()

        def request(prompt: list[int], params: SamplingParams) -> Request:
            key = seeds.root_path(prompt), params.seed
            first = numbered[key]
            numbered[key] += params.best_of or params.n
            return self._request(prompt, params, first)

        requests = _map("prompt", request, tokens, each)
        self._run(requests, progress)
        return [request.result() for request in requests]

    def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[Result]:
        """`generate`, on one conversation or a list of them in the model's chat template."""
        options = _chat_options(tools, chat_template_kwargs)
        if continue_final_message:
            options["continue_final_message"] = True
        batch = [conversations] if is_conversation(conversations) else conversations
        if not isinstance(batch, list | tuple):
            raise TypeError(f"a conversation is a list of messages, not {type(batch).__name__}")
        prompts = _map("conversation", lambda one: self._codec.encode_chat(one, options), batch)
        return self.generate(prompts, params, progress=progress)

    def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> Iterator[Delta]:
        """Yield each sample's tokens as they are drawn. Dropping the iterator stops them."""
        [params] = _one_each(params, 1, SamplingParams)
        if params.best_of not in (None, params.n):
            raise ValueError("best_of cannot be streamed: the best are known only at the end")
        return self._deltas(self._request(self._encode(prompt, {}), params, stream=True))

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams | Sequence[BeamSearchParams] | None = None,
        *,
        progress: bool = True,
    ) -> list[Result]:
        """Each prompt's `beam_width` best continuations, the best first."""
        tokens = self._encode_all(prompts)
        searches = _map(
            "prompt",
            lambda prompt, params: BeamSearch(self._engine, prompt, params, self._limits),
            tokens,
            _one_each(params, len(tokens), BeamSearchParams),
        )
        self._run(searches, progress)
        return [search.result() for search in searches]

    def branch(
        self,
        prompt: Prompt | Sequence[Message],
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Branch:
        """The root of a tree, from text, token ids or chat messages. It runs no model."""
        self._engine.runner  # noqa: B018 (a closed engine raises)
        options = _chat_options(tools, chat_template_kwargs)
        tokens = self._encode(prompt, options)
        messages: Any = deepcopy(prompt) if is_conversation(prompt) else ()
        turns = (Turn(0, len(tokens), tuple(messages)),) if messages else ()
        return self._forest.plant(tokens, Chat(options, turns))

    def extend(self, branches: Branch | Sequence[Branch], params: Params = None) -> list[Output]:
        """Grow each branch by one sampled continuation, all in one batch."""
        nodes = self._nodes(branches)
        if len(set(nodes)) < len(nodes):
            raise ValueError("a branch appears twice in the call: fork it to extend it twice")
        each = _one_each(params, len(nodes), SamplingParams)
        # Separate roots of one prompt have one path, and would draw the same tokens.
        paths, seen = [], Counter[tuple[seeds.Path, int | None]]()
        for node, one in zip(nodes, each, strict=True):
            repeats = seen[node.path, one.seed]
            paths.append(seeds.follow(node.path, "repeat", repeats) if repeats else node.path)
            seen[node.path, one.seed] += 1
        jobs = _map("branch", self._extension, nodes, each, paths, range(len(nodes)))
        before = [(node.drawn, node.finished, node.path) for node in nodes]
        try:
            self._run(jobs)
            for node, one, path, job in zip(nodes, each, paths, jobs, strict=True):
                if tokens := job.sample.tokens:
                    first = node.sequence.length - len(tokens)
                    node.drawn = {**node.drawn, **dict(enumerate(job.sample.logprobs, first))}
                    node.finished = not one.ignore_eos and tokens[-1] in self._limits.eos_token_ids
                    node.path = path
        except BaseException:
            with self._engine.turn():
                for node, job, state in zip(nodes, jobs, before, strict=True):
                    job.cancel()
                    node.drawn, node.finished, node.path = state
            raise
        return [job.sample.output() for job in jobs]

    def logprobs(
        self,
        branches: Branch | Sequence[Branch],
        continuations: Sequence[Prompt],
        temperature: float = 1.0,
    ) -> list[list[float]]:
        """The logprob of each token of the i-th continuation after the i-th branch."""
        nodes, tokens = self._nodes(branches), self._continuations(continuations)
        if len(nodes) != len(tokens):
            raise ValueError(f"got {len(tokens)} continuations for {len(nodes)} branches")
        temperature = number("temperature", temperature, high=1e6, above=0)
        return self._logprobs(nodes, tokens, max(temperature, 1e-30))  # Not 0 in float32.

    def score(
        self, branches: Branch | Sequence[Branch], continuations: Sequence[Prompt]
    ) -> list[list[float]]:
        """For each branch, the summed raw logprob of each continuation."""
        nodes, tokens = self._nodes(branches), self._continuations(continuations)
        pairs = [node for node in nodes for _ in tokens], tokens * len(nodes)
        sums = map(math.fsum, self._logprobs(*pairs, 1.0))
        return [[next(sums) for _ in tokens] for _ in nodes]

    def tree(self) -> Tree:
        """A picture of the live branches, their blocks and the blocks' holders."""
        return draw_tree(self._forest)

    def stats(self) -> Stats:
        with self._engine.turn():
            scheduler = self._engine.scheduler
            return Stats(
                blocks_total=scheduler.pool.capacity,
                blocks_used=scheduler.pool.used,
                blocks_cached=scheduler.pool.cached,
                peak_blocks_used=scheduler.pool.peak_used,
                cow_copies=scheduler.tables.cow_copies,
                preemptions=scheduler.preemptions,
                tokens_computed=scheduler.tokens_computed,
                prefix_hit_tokens=scheduler.prefix_hit_tokens,
            )

    def load_weights(self, weights: nn.Module | NamedTensors) -> None:
        """Copy in a model's weights, or some named tensors, and drop all cache."""
        self._engine.load_weights(self._layout.check(weights))

    def release_cache(self) -> None:
        """Give the pool's memory back until the next call. Branches keep their tokens."""
        self._engine.release_cache()

    def close(self) -> None:
        """Give back the weights, the pool and the threads."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, prompt: Any, options: Mapping[str, Any]) -> list[int]:
        if is_conversation(prompt):
            return self._codec.encode_chat(prompt, options)
        return self._codec.encode(prompt, start=True)

    def _encode_all(self, prompts: Any) -> list[list[int]]:
        prompts = as_list(prompts)
        if not isinstance(prompts, str | list | tuple):
            raise TypeError(f"prompts must be text or a list, not {type(prompts).__name__}")
        if isinstance(prompts, str) or (prompts and all(isinstance(p, Integral) for p in prompts)):
            prompts = [prompts]
        return _map("prompt", lambda prompt: self._codec.encode(prompt, start=True), prompts)

    def _request(
        self, prompt: list[int], params: SamplingParams, first: int = 0, *, stream: bool = False
    ) -> Request:
        room = self._limits.room(len(prompt), params.max_tokens, params.min_tokens)
        return Request(self._engine, prompt, self._limits.rules(params, room), first, stream=stream)

    def _deltas(self, request: Request) -> Iterator[Delta]:
        with closing(self._engine.drive([request])) as steps:
            for _ in steps:
                while request.deltas:
                    yield request.deltas.popleft()
        yield from request.deltas  # Other calls' steps may have finished it.

    def _nodes(self, branches: Branch | Sequence[Branch]) -> list[Node]:
        listed = list(branches) if isinstance(branches, list | tuple) else [branches]
        return _map("branch", self._forest.node_of, listed)

    def _extension(
        self, node: Node, params: SamplingParams, path: seeds.Path, index: int
    ) -> Extension:
        if (params.best_of or params.n) != 1:
            raise ValueError("n and best_of must be 1 here: fork the branch for more samples")
        limits, length = self._limits, node.sequence.length
        if node.finished:
            room = 0
        elif params.max_tokens is None:
            room = min(limits.context, limits.slots) - length
        else:
            room = min(params.max_tokens, limits.context - length)
            limits.check_length(length, room)
        sample = Sample(limits.rules(params, room), node.sequence, path, index)
        if not room:
            sample.finish_reason = "stop" if node.finished else "length"
        return Extension(self._engine, node.sequence, sample)

    def _continuations(self, continuations: Sequence[Prompt]) -> list[list[int]]:
        if not isinstance(continuations, list | tuple):
            raise TypeError(f"continuations must be a list, not {type(continuations).__name__}")
        return _map("continuation", lambda c: self._codec.encode(c, start=False), continuations)

    def _logprobs(
        self, nodes: list[Node], continuations: list[list[int]], temperature: float
    ) -> list[list[float]]:
        jobs = []
        for node, tokens in zip(nodes, continuations, strict=True):
            self._limits.check_length(node.sequence.length, len(tokens))
            jobs.append(Scoring(self._engine, node.sequence, tokens, temperature))
        self._run(jobs)
        return [[logprob for _, logprob, _ in job.picks] for job in jobs]

    def _run(self, jobs: Sequence[Job], progress: bool = False) -> None:
        # `disable=None` shows the bar on a terminal only.
        hidden = None if progress and len(jobs) > 1 else True
        with (
            tqdm(total=len(jobs), unit="prompt", leave=False, disable=hidden) as bar,
            closing(self._engine.drive(list(jobs))) as steps,
        ):
            for _ in steps:
                if not bar.disable:
                    bar.update(sum(job.done for job in jobs) - bar.n)


def _map(noun: str, function: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """`map`, with the index of the item in its error."""
    results = []
    for index, arguments in enumerate(zip(*columns, strict=True)):
        try:
            results.append(function(*arguments))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{noun} {index}: {error}") from None
    return results


def _one_each(params: Any, count: int, kind: type[T]) -> list[T]:
    if not isinstance(params, list | tuple):
        params = [kind() if params is None else params] * count
    if len(params) != count:
        raise ValueError(f"got {len(params)} params for {count} inputs: give one, or one each")
    for one in params:
        if not isinstance(one, kind):
            raise TypeError(f"params must be {kind.__name__}, not {type(one).__name__}")
    return list(params)


def _chat_options(tools: Sequence[Any] | None, extra: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**(extra or {}), **({} if tools is None else {"tools": tools})}

"""What `LLM` and `AsyncLLM` have in common: their arguments, and the calls that run no model."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from torch import nn
from transformers import PreTrainedTokenizerBase

from kvfork.arguments.checks import flag, integer, need_extra, optional
from kvfork.arguments.names import Advising, advising
from kvfork.arguments.sizes import parse_bytes
from kvfork.branch import Branch, root_of
from kvfork.client import inputs, update
from kvfork.client.changes import ReleaseCache, Resume, UnloadLora
from kvfork.client.client import Client, LocalClient
from kvfork.client.tree import Tree, draw_tree
from kvfork.loading.loader import LoadOptions, load
from kvfork.loading.sources.updates import Folder
from kvfork.loading.weights.repository import Hub
from kvfork.loading.weights.update import NamedTensors, WeightParts
from kvfork.models.lora import Adapter
from kvfork.outputs import Stats
from kvfork.params import DEFAULT_MODEL, SamplingParams, check_lora
from kvfork.scheduler.router import MAX_WORKERS
from kvfork.text.template import read_template
from kvfork.text.tokenizer import Message, Prompt

Conversation = Sequence[Message] | Branch
AnyPrompt = Prompt | Conversation
Prompts = AnyPrompt | Sequence[AnyPrompt]
Params = SamplingParams | Sequence[SamplingParams] | None


class BaseLLM(Advising):
    """`client` is for kvfork's own front ends. It is no part of the public interface."""

    @advising
    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module = DEFAULT_MODEL,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        hf_token: str | bool | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        max_model_len: int | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        dtype: str = "auto",
        quantization: str | None = None,
        kv_dtype: str = "auto",
        device: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
        block_size: int = 16,
        kv_memory: int | str | None = None,
        num_blocks: int | None = None,
        max_batch_tokens: int | None = None,
        max_num_seqs: int | None = None,
        prefix_cache: bool = True,
        share: bool = True,
        merge: bool = False,
        speculate: bool | Literal["auto"] = "auto",
        data_parallel_size: int | None = None,
        ray: str | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike | nn.Module):
            raise TypeError(
                f"model must be a hub id, a folder or a loaded model, not {type(model).__name__}"
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase | str | os.PathLike | None):
            raise TypeError(
                "tokenizer must be a hub id, a folder or a loaded tokenizer, "
                f"not {type(tokenizer).__name__}"
            )
        if not isinstance(revision, str | None) or revision == "":
            raise ValueError(f"revision must be a branch, a tag or a commit, not {revision!r}")
        if not isinstance(hf_token, str | bool | None):
            raise TypeError(f"hf_token must be text, True or False, not {type(hf_token).__name__}")
        if kv_memory is not None and num_blocks is not None:
            raise ValueError("give kv_memory or num_blocks, not both")
        if not isinstance(speculate, bool) and speculate != "auto":
            raise ValueError(f'speculate must be "auto", True or False, not {speculate!r}')
        workers = optional("data_parallel_size", data_parallel_size, 1, MAX_WORKERS)
        if not isinstance(ray, str | None) or ray == "":
            raise ValueError(f'ray must be "local", "auto" or a cluster\'s address, not {ray!r}')
        options = LoadOptions(
            dtype=str(dtype).removeprefix("torch."),
            device=str(device),
            backend=backend,
            threads=optional("threads", threads, 1, 1024),
            block_size=integer("block_size", block_size, 1, 1 << 16),
            kv_memory=None if kv_memory is None else parse_bytes("kv_memory", kv_memory),
            num_blocks=optional("num_blocks", num_blocks, 1),
            revision=revision,
            tokenizer=tokenizer,
            chat_template=None if chat_template is None else read_template(chat_template),
            max_model_len=optional("max_model_len", max_model_len, 2),
            quantization=quantization,
            kv_dtype=kv_dtype,
            hub=Hub(hf_token, None if download_dir is None else os.fspath(download_dir)),
            max_batch_tokens=optional("max_batch_tokens", max_batch_tokens, 1, 1 << 20),
            max_num_seqs=optional("max_num_seqs", max_num_seqs, 1, 1 << 19),
            share=flag("share", share),
            prefix_cache=flag("prefix_cache", prefix_cache),
            merge=flag("merge", merge),
            speculate=speculate,
        )
        if ray or (workers or 1) > 1:
            need_extra("ray", "ray")
            from kvfork.client.workers.start import start_on_ray

            self.client: Client = start_on_ray(model, options, workers, ray)
        else:
            self.client = LocalClient(load(model, options))
        self.backend = self.client.facts.backend
        self.implementation = self.client.facts.implementation
        self.tokenizer = self.client.tokenizer.hf
        self.max_model_len = self.client.limits.max_length

    @advising
    def branch(
        self,
        prompt: AnyPrompt,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        lora: str | None = None,
    ) -> Branch:
        """The root of a tree. It runs no model."""
        options = inputs.chat_options(tools, chat_template_kwargs, continue_final_message)
        return root_of(self.client, prompt, options, cache_salt, lora)

    def tree(self) -> Tree:
        """A picture of the live branches, their blocks and the blocks' holders."""
        return self.client.local("tree").ask(partial(draw_tree, self.client.forest))

    def stats(self) -> Stats:
        return self.client.stats()

    @property
    def weights_version(self) -> int:
        return self.client.version

    @property
    def paused(self) -> bool:
        return self.client.paused

    @advising
    def load_weights(
        self,
        weights: nn.Module | NamedTensors | str | os.PathLike[str] | Folder | WeightParts,
        version: int | None = None,
        running: str = "wait",
    ) -> int:
        """Copy in a model, a folder or some named tensors, and return the version.

        `running` says what samples that have begun do. See docs/weights.md.
        """
        return update.load_weights(self.client, weights, version, running)

    @advising
    def pause(self, running: str = "keep") -> None:
        """No step runs until `resume`, and all loads of weights until then are one version."""
        update.pause(self.client, running)

    def resume(self) -> None:
        update.apply(self.client, Resume())

    @advising
    def load_lora(
        self, name: str, adapter: nn.Module | str | os.PathLike[str] | Folder | Adapter
    ) -> None:
        """A name again replaces its adapter. Calls that have begun end on the one that they had."""
        update.load_lora(self.client, check_lora(name), adapter)

    def unload_lora(self, name: str) -> None:
        """Its memory is given back once the calls that use it have ended."""
        update.apply(self.client, UnloadLora(check_lora(name)))

    @advising
    def release_cache(self, *, weights: bool = False) -> None:
        """Give the pool's memory back until the next call. Branches keep their tokens.

        With `weights`, theirs too, until all of them are loaded again.
        """
        if flag("weights", weights):
            update.release_weights(self.client)
        else:
            update.apply(self.client, ReleaseCache())

    def close(self) -> None:
        """Give back the weights, the pool and the threads."""
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

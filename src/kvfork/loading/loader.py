"""From `LLM`'s arguments to an engine, in one pass: config, spec, weights, backend."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from kvfork.backends.choice import choose_platform, faster_than, with_one_tile
from kvfork.backends.classifier import Classifier
from kvfork.backends.devices import use_threads
from kvfork.backends.layout import CacheShape
from kvfork.backends.platform import Platform
from kvfork.backends.records import RECORD_VERSION
from kvfork.backends.runner import Runner
from kvfork.backends.sizing import (
    MAX_BLOCKS,
    blocks_within,
    default_memory,
    free_memory_on,
    pool_bytes,
    step_limits,
)
from kvfork.engine.drafts.drafter import Drafter, native_drafter
from kvfork.engine.engine import Engine
from kvfork.engine.limits import Limits
from kvfork.loading.fit import check_fits, room_on, too_large
from kvfork.loading.generation_config import sampling_defaults
from kvfork.loading.sources import WeightSource, open_source
from kvfork.loading.sources.checkpoint import quantisation_of
from kvfork.loading.trial import check_against, check_bits, pool_for_trial
from kvfork.loading.weights.fingerprint import Fingerprint
from kvfork.loading.weights.lora import NO_ADAPTER, LoraTargets, Target
from kvfork.loading.weights.names import Names
from kvfork.loading.weights.precision import (
    checked_quantization,
    spec_with_precision,
    with_precision,
)
from kvfork.loading.weights.repository import DEFAULT_HUB, Hub, Repository
from kvfork.loading.weights.resident import Resident
from kvfork.loading.weights.sent import Sent
from kvfork.loading.weights.settings import Settings
from kvfork.loading.weights.tokenizer import read_tokenizer, usable
from kvfork.loading.weights.update import WeightChecker
from kvfork.models.cache import caches_of
from kvfork.models.classifier import ClassifierSpec, classifier_of
from kvfork.models.families import spec_of_loaded
from kvfork.models.pieces import Piece
from kvfork.models.quantization import has_fp8_activations, stored_formats
from kvfork.models.spec import ModelSpec
from kvfork.structured.compiler import GrammarCompiler
from kvfork.text.template import with_template
from kvfork.text.tokenizer import Tokenizer

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class LoadOptions:
    dtype: str = "auto"
    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    block_size: int = 16
    kv_memory: int | None = None
    num_blocks: int | None = None
    max_batch_tokens: int | None = None
    max_num_seqs: int | None = None
    share: bool = True
    prefix_cache: bool = True
    merge: bool = False
    speculate: bool | str = "auto"
    most_blocks: int | None = None  # All that the work could use, if that is known.
    most_states: int = 0  # Besides those.
    revision: str | None = None
    tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None
    chat_template: str | None = None  # Its text.
    max_model_len: int | None = None
    quantization: str | None = None
    kv_dtype: str = "auto"
    hub: Hub = DEFAULT_HUB
    hashed: bool = True  # False if nothing will ask for the weights' fingerprint.
    owns_model: bool = True  # False if it was handed one, which may be a trainer's.


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    limits: Limits
    checker: WeightChecker
    implementation: str
    resident: Resident
    arithmetic: str  # Equal where one engine's cache serves another with the same weights.
    options: LoadOptions
    quantization: str | None  # That argument, or else the method that its files are in.
    sampling_defaults: dict[str, Any]  # Its makers', which only a front end may choose to use.

    @property
    def settings(self) -> Settings:
        return self.checker.settings


class _Opened(NamedTuple):
    runner: Runner
    checker: WeightChecker
    context: int
    fingerprint: Fingerprint
    model: object  # All but its weights that bears on its cache.
    live: Any  # The `LiveModel` that they came from, if any.
    classifier: Classifier | None


def load(model: object, options: LoadOptions) -> LoadedModel:
    """`model` is a hub id, a folder, a GGUF file or a transformers model."""
    if options.dtype not in ("auto", *DTYPES):
        raise ValueError(f"dtype must be auto, {', '.join(DTYPES)}, not {options.dtype!r}")
    platform = choose_platform(options.device, options.backend, options.threads)
    if options.kv_dtype not in ("auto", "int8"):
        raise ValueError(f"kv_dtype must be auto or int8, not {options.kv_dtype!r}")
    if options.speculate is True and not native_drafter():
        raise ValueError("speculate=True needs kvfork's native code, which this install lacks")
    source = open_source(model, options.revision, options.hub)
    stored = quantisation_of(source.config)
    method = "gguf" if source.spec else stored.method if stored else None
    options = replace(options, quantization=checked_quantization(options.quantization, method))
    head = classifier_of(source.architecture, source.config.to_dict())
    hf, eos = _tokenizer(model, source, options), source.eos_token_ids()
    if hf is not None and hf.eos_token_id is not None:
        eos |= {hf.eos_token_id}  # Fine-tuning often changes only the tokenizer's.
    try:
        spec, not_native = _native_spec(source), None
    except ValueError as error:
        spec, not_native = None, str(error)
    options = replace(options, owns_model=not isinstance(model, torch.nn.Module))
    if spec:
        opened = _load_native(source, spec, head, platform, options)
    else:
        opened = _load_fallback(source, not_native, head, platform, options)
    runner = opened.runner
    step = step_limits(platform.device, options.max_batch_tokens, options.max_num_seqs)
    # By default drafts must change no bit, and the fallback's products are PyTorch's.
    timed = options.speculate == "auto" and spec is not None and runner.backend.batch_invariant
    drafts = options.speculate is True or (timed and native_drafter())
    engine = Engine(
        runner, *step, share=options.share, prefix_cache=options.prefix_cache,
        drafter=Drafter(runner, timed=timed) if drafts else None,
    )  # fmt: skip
    tokenizer = Tokenizer(hf, runner.model.vocab, opened.context, judges=head is not None)
    cache = engine.scheduler.cache
    size = partial(pool_bytes, platform, runner.backend.shape)
    limits = Limits(
        tokenizer,
        eos,
        opened.context,
        cache.max_length,
        lambda tokens: size(cache.least_blocks(tokens)),
        GrammarCompiler(tokenizer),
        options.merge,
        source.suppressed_token_ids(),
        bool(spec and spec.routing[0]),
        opened.classifier.spec if opened.classifier else None,
    )
    implementation, arithmetic = "tuned" if spec else "transformers", _arithmetic(opened)
    resident = _resident(opened, engine)
    return LoadedModel(
        engine, limits, opened.checker, implementation, resident, arithmetic, options,
        options.quantization or method, sampling_defaults(source.generation_config()),
    )  # fmt: skip


def _resident(opened: _Opened, engine: Engine) -> Resident:
    """It gives the engine the model's own LoRA."""
    adapter, sent, targets = NO_ADAPTER, Sent(), opened.checker.lora
    if opened.live is not None:
        adapter, sent = targets.check(opened.live.adapter), sent.changed(opened.live)[1]
        engine.adapters.set_own(opened.runner.model, targets.place(adapter))
    altered = opened.live is not None and opened.live.alters_base
    return Resident(opened.checker, opened.fingerprint, adapter, sent, altered, opened.classifier)


def _tokenizer(
    model: object, source: WeightSource, options: LoadOptions
) -> PreTrainedTokenizerBase | None:
    given = None if source.spec and options.tokenizer == model else options.tokenizer
    if isinstance(given, str | os.PathLike):
        revision = options.revision if given == model else None
        repository = Repository(os.fspath(given), revision, "tokenizer", hub=options.hub)
        if (tokenizer := read_tokenizer(repository)) is None:
            raise ValueError(f"{repository} has no tokenizer.json, or other vocabulary")
    else:
        tokenizer = source.tokenizer() if given is None else usable(given)
    if options.chat_template is None:
        return tokenizer
    if tokenizer is None:
        raise ValueError("chat_template needs a tokenizer, and the model has none: pass one")
    return with_template(tokenizer, options.chat_template)


def _native_spec(source: WeightSource) -> ModelSpec | None:
    if source.model_class and not source.model_class.__module__.startswith("transformers.models."):
        return None  # A subclass may have a forward pass of its own.
    return source.spec or spec_of_loaded(source.config)


def _load_native(
    source: WeightSource,
    spec: ModelSpec,
    head: ClassifierSpec | None,
    platform: Platform,
    options: LoadOptions,
) -> _Opened:
    spec = replace(head.on(spec) if head else spec, context=_context(options, spec.context))
    # By the config first, so that nothing is fetched in vain.
    least = stored.smallest(spec) if (stored := quantisation_of(source.config)) else spec
    running = spec_with_precision(least, options.quantization, options.dtype)
    check_fits(running, _dtype(options, torch.bfloat16), platform, least)
    weights = source.for_spec(spec)
    names = Names(weights.spec)
    fingerprint = Fingerprint(names.stacks)
    if options.hashed:
        config = None if weights.live else source.config
        weights = replace(weights, pieces=fingerprint.taking(weights.pieces, config))
    if source.spec and stored_formats(spec) and not platform.keeps_float32:
        # A quantised GGUF file names no dtype, and some families overflow float16.
        weights = replace(weights, dtype=torch.bfloat16)
    given, weights = weights.spec, with_precision(weights, options.quantization, options.dtype)
    spec, dtype = weights.spec, _dtype(options, weights.dtype)
    check_fits(spec, dtype, platform, given)
    classifier = Classifier(head, platform.device) if head else None
    pieces = classifier.taking(weights.pieces) if classifier else weights.pieces

    block = CacheShape(caches_of(spec), 1, options.block_size, dtype, options.kv_dtype == "int8")
    shape = _size_pool(block, platform, options, spec.vocab, platform.weight_bytes(spec, dtype))
    if options.backend == "auto" and faster_than(platform, options.threads):
        trusted = platform.open_native(spec, small := pool_for_trial(block))
        trusted.model.load(pieces)

        def check(one: Platform) -> None:
            tried = one.open_native(spec, small, trusted.model)
            check_against(tried, trusted, spec.vocab, has_fp8_activations(spec))
            check_bits(tried, spec.vocab)

        platform = _fastest(platform, options, check)
        shape = _size_pool(block, platform, options, spec.vocab)
        runner = platform.open_native(spec, shape, trusted.model)
    else:
        runner = platform.open_native(spec, shape)
        runner.model.load(pieces)

    checker = WeightChecker(
        spec.shapes(),
        spec.ties(),
        Settings.of(source.config),
        names,
        LoraTargets.of(spec, weights.named or spec),
        spec,
        weights.fixed,
        _takes_adapters(options, dtype),
    )
    described = replace(spec, context=0)
    return _Opened(runner, checker, spec.context, fingerprint, described, weights.live, classifier)


def _load_fallback(
    source: WeightSource,
    not_native: str | None,
    head: ClassifierSpec | None,
    platform: Platform,
    options: LoadOptions,
) -> _Opened:
    # These import transformers' modelling code, and a native model starts faster without it.
    from kvfork.loading.fallback.classifier import classifier_in
    from kvfork.loading.fallback.lora import adaptable_modules
    from kvfork.loading.fallback.model import FallbackModel, verify
    from kvfork.loading.fallback.names import SavedNames
    from kvfork.loading.fallback.network import Network
    from kvfork.loading.fallback.probe import context_of
    from kvfork.loading.fallback.support import check_config, refusing, supported_class

    with refusing(source.config.model_type, not_native):
        model_class = supported_class(source.config, source.architecture, source.model_class)
    if options.quantization:
        raise ValueError(
            f"quantization is for the native families, and this {source.config.model_type} model "
            f"runs in the transformers fallback{f' ({not_native})' if not_native else ''}: "
            "leave it out"
        )
    _context(options, context_of(source.config))  # Before any weight is fetched.
    live = source.for_fallback(model_class)
    dtype = _dtype(options, live.dtype)
    needed = sum(map(math.prod, live.shapes().values())) * dtype.itemsize
    if (
        platform.device.type != "cpu"
        and options.owns_model
        and needed > (free := room_on(platform.device))
    ):
        raise too_large(needed, free, platform.device, "The transformers fallback cannot quantise")
    use_threads(options.threads)
    with refusing(live.config.model_type, not_native):
        check_config(live.config, model_class)  # The class may have read the config its own way.
        network = Network(live, platform.device, dtype)
        verify(network, platform)
        classifier = classifier_in(live, network, head) if head else None
    platform = _fastest(platform, options, partial(verify, network))

    block = CacheShape(network.caches(), 1, options.block_size, dtype, options.kv_dtype == "int8")
    shape = _size_pool(block, platform, options, network.vocab)
    runner = platform.open_fallback(partial(FallbackModel, network), shape)

    names, settings = SavedNames(network.module), Settings.of(live.config)
    takes = _takes_adapters(options, network.dtype)
    modules = adaptable_modules(network.module).items()
    lora = LoraTargets(names, {name: [Target(name, shape)] for name, (_, shape) in modules})
    checker = WeightChecker(live.shapes(), live.ties(), settings, names, lora, takes_adapters=takes)
    fingerprint, constants = Fingerprint(names.stacks), Fingerprint()
    if options.hashed:
        deque(fingerprint.taking(Piece(name, live[name]) for name in checker.shapes), 0)
        deque(constants.taking(Piece(name, one) for name, one in live.constants.items()), 0)
    described = live.model_class, settings, constants.digest()
    context = _context(options, network.context)
    return _Opened(runner, checker, context, fingerprint, described, live, classifier)


def _fastest(
    platform: Platform, options: LoadOptions, check: Callable[[Platform], None]
) -> Platform:
    """On a GPU, "auto" takes the Triton kernels if they pass a check there."""
    if options.backend != "auto" or not (make := faster_than(platform, options.threads)):
        return platform
    failure = None
    for form in make, lambda: with_one_tile(make()):
        try:
            check(faster := form())
        except Exception as error:  # A compiler or a driver may raise anything.
            failure = failure or str(error) or repr(error)
        else:
            break
    else:
        faster = platform
    if failure:
        logging.getLogger("kvfork").warning(
            "kvfork's Triton kernels did not pass their check on %s, so it runs %s: %s",
            platform.device,
            "the slower torch backend" if faster is platform else "them in one tile, more slowly",
            failure,
        )  # fmt: skip
    return faster


def _arithmetic(opened: _Opened) -> str:
    backend = opened.runner.backend
    shape = replace(backend.shape, num_blocks=0, block_size=0)
    described = RECORD_VERSION, backend.arithmetic, shape, opened.model
    return sha256(repr(described).encode()).hexdigest()[:32]


def _context(options: LoadOptions, longest: int) -> int:
    if (context := options.max_model_len or longest) > longest:
        raise ValueError(f"max_model_len is {context}, but the model's context holds {longest}")
    return context


def _dtype(options: LoadOptions, stored: torch.dtype) -> torch.dtype:
    dtype = DTYPES.get(options.dtype, stored)
    if dtype not in DTYPES.values():
        raise ValueError(f"weights of {dtype} are not supported")
    return dtype


def _takes_adapters(options: LoadOptions, dtype: torch.dtype) -> bool:
    """Whether its weights keep a merged adapter's updates, or the user chose their rounding."""
    return dtype == torch.float32 or options.dtype != "auto" or options.quantization is not None


def _size_pool(
    block: CacheShape, platform: Platform, options: LoadOptions, vocab: int, weight_bytes: int = 0
) -> CacheShape:
    """`weight_bytes` are those still to be allocated."""
    free = free_memory_on(platform.device) - weight_bytes
    step = step_limits(platform.device, options.max_batch_tokens, options.max_num_seqs)
    usual = default_memory(free, options.owns_model and platform.device.type != "cpu", vocab, step)
    memory = options.kv_memory or min(usual, pool_bytes(platform, block, MAX_BLOCKS))
    count = options.num_blocks or blocks_within(memory, platform, block)
    if options.most_blocks:
        count = min(count, options.most_blocks + block.bytes.blocks_for_states(options.most_states))
    if count > MAX_BLOCKS:
        raise ValueError(
            f"kv_memory or num_blocks gives {count:,} blocks; the limit is {MAX_BLOCKS:,}"
        )
    return replace(block, num_blocks=count)

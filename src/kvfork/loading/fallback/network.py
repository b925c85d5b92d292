"""A copy of a transformers model whose attention calls come to kvfork."""

import inspect
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvfork.loading.fallback import attention
from kvfork.loading.fallback.probe import AttentionProbe, LongCache, context_of
from kvfork.loading.weights.checks import check_tensor
from kvfork.loading.weights.live import LiveModel
from kvfork.models.cache import KeysValues
from kvfork.models.classifier import classifies

TRIAL_TOKENS = 8


class Network:
    """A private copy of a model, which takes a step's tokens as one row with their positions.

    Of a classifier only the body runs, and its final states stand in for logits.
    """

    def __init__(self, live: LiveModel, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        # PyTorch's 16-bit products are many times slower than float32 on most processors.
        self.dtype = torch.float32 if device.type == "cpu" else dtype
        self.context = context_of(live.config)
        self.module = _copy(live, device, self.dtype)
        decoder = self.module.get_decoder()  # In some models that is the name of the head.
        self._body = decoder if isinstance(decoder, PreTrainedModel) else self.module.base_model
        self._runs, self._output = self.module, "logits"
        if classifies(live.architecture):
            self._runs = self._body = self.module.base_model
            self._output = "last_hidden_state"
        self._arguments = inspect.signature(self._runs.forward).parameters
        vocab = len(self.module.get_input_embeddings().weight)
        self.trial_tokens = torch.arange(3, 3 + 2 * TRIAL_TOKENS, device=device).view(2, -1) % vocab
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            trial = self._runs(input_ids=self.trial_tokens, use_cache=False)
            self.trial_logits = getattr(trial, self._output).float()
            # What a classifier's own head makes of the first sequence.
            self.trial_labels = (
                None
                if self._runs is self.module
                else self.module(input_ids=self.trial_tokens[:1], use_cache=False).logits.float()
            )
        self.vocab = min(self.trial_logits.shape[2], vocab) if self._runs is self.module else vocab
        attention.use_attention(self.module, attention.NAME)
        probe = self._probe()
        self.layers = probe.layers
        self.kv_heads, self.head_size = probe.heads()
        probe.check_window(live.config)
        self._check_positions(probe)

    def caches(self) -> tuple[KeysValues, ...]:
        return tuple(KeysValues(self.kv_heads, self.head_size, one.window) for one in self.layers)

    def run(
        self,
        handler: attention.AttentionHandler,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        **more: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The logits of `rows`, and their final states if the model has a body that gives them."""
        chooses, states = "logits_to_keep" in self._arguments, list[Tensor]()
        with (
            attention.handled_by(handler),
            torch.autocast(self.device.type, enabled=False),
            self._body.register_forward_hook(lambda _, __, out: states.append(out[0][0])),
        ):
            output = self._runs(
                input_ids=tokens[None],
                position_ids=positions[None],
                # With no mask, transformers would look for packed sequences in the positions.
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
                return_dict=True,
                **({"logits_to_keep": rows} if chooses else {}),
                **more,
            )
        logits: Tensor = getattr(output, self._output)[0, :, : self.vocab]
        found = states and self._body is not self.module
        return logits if chooses else logits[rows], states[-1][rows] if found else None

    @torch.inference_mode()
    def _probe(self, **more: Any) -> AttentionProbe:
        probe, positions = (
            AttentionProbe(self.context),
            torch.arange(TRIAL_TOKENS, device=self.device),
        )
        self.run(probe, self.trial_tokens[0], positions, positions[-1:], **more)
        return probe

    def _check_positions(self, probe: AttentionProbe) -> None:
        """Some models scale queries by their cache's length, from thousands of tokens on."""
        name = "cache" if "cache" in self._arguments else "past_key_values"
        late = self._probe(**{name: LongCache(self.context - TRIAL_TOKENS)})
        for (q, _, _), (late_q, _, _) in zip(probe.inputs, late.inputs, strict=True):
            if (q - late_q).float().norm() > 1e-2 * q.float().norm():
                raise ValueError("it takes positions from its cache, not from position_ids")


@torch.inference_mode(False)  # Or `load` could not write to the copy outside that mode.
def _copy(live: LiveModel, device: torch.device, dtype: torch.dtype) -> Any:
    config = deepcopy(live.config)
    config._attn_implementation = "eager"
    config.output_attentions = config.output_hidden_states = False
    config.return_dict = True
    if device.type == "cpu":
        config._experts_implementation = "eager"
    with torch.random.fork_rng([]), torch.device("meta"):
        module = live.model_class(config).eval()
    wanted, ties, copies = module.state_dict(), live.ties(), dict[str, Tensor]()
    if odd := wanted.keys() ^ live.keys():
        raise ValueError(f"the model and its config disagree about a tensor {min(odd)}")
    for name in (*live, *live.constants):
        path, _, last = name.rpartition(".")
        stored = live.stored[name] if name in live else live.constants[name]
        check_tensor(name, stored, tuple(wanted.get(name, stored).shape))
        trained = isinstance(stored, nn.Parameter)
        # What the model keeps in float32 beside 16-bit weights stays so.
        cast = stored.is_floating_point() and (
            dtype == torch.float32 or (trained and stored.dtype == live.model.dtype)
        )
        if name in ties:
            copies[name] = copies[ties[name]]
        else:
            tensor = live.get(name, stored).to(device, dtype if cast else stored.dtype, copy=True)
            copies[name] = nn.Parameter(tensor, requires_grad=False) if trained else tensor
        setattr(module.get_submodule(path), last, copies[name])
    return module

"""Any other decoder: its transformers class runs the layers, and the backend the attention."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from kvfork.runtime.backends.base import Backend, CacheShape, Scoring
from kvfork.runtime.batch import Batch
from kvfork.runtime.devices import upload
from kvfork.runtime.layout import check_tensor
from kvfork.runtime.live import LiveModel
from kvfork.runtime.models import plug
from kvfork.runtime.models.survey import LongCache, Survey, context_of

TRIAL_TOKENS = 8


@contextmanager
def refusing(model_type: str) -> Iterator[None]:
    """Whatever goes wrong inside a model's own code means that it cannot run here."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"it fails with {error!r}"
        raise ValueError(f"model_type {model_type!r} is not supported: {cause}") from error


class Network:
    """A private copy of a model, which takes a step's tokens as one row with their positions."""

    def __init__(self, live: LiveModel, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        # PyTorch's 16-bit products are many times slower than float32 on most processors.
        self.dtype = torch.float32 if device.type == "cpu" else dtype
        self.context = context_of(live.config)
        self.module = _copy(live, device, self.dtype)
        self._arguments = inspect.signature(self.module.forward).parameters
        vocab = len(self.module.get_input_embeddings().weight)
        self._tokens = torch.arange(3, 3 + 2 * TRIAL_TOKENS, device=device).view(2, -1) % vocab
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            self._expected = self.module(input_ids=self._tokens, use_cache=False).logits.float()
        self.vocab = min(self._expected.shape[2], vocab)
        plug.use_attention(self.module, plug.NAME)
        survey = self._survey()
        self.scorings = survey.scorings
        self.kv_heads, self.head_size = survey.heads()
        survey.check_window(live.config)
        self._check_positions(survey)

    def run(
        self, socket: plug.Socket, tokens: Tensor, positions: Tensor, rows: Tensor, **more: Any
    ) -> Tensor:
        """The logits of `rows`."""
        chooses = "logits_to_keep" in self._arguments
        with plug.plugged(socket), torch.autocast(self.device.type, enabled=False):
            logits: Tensor = self.module(
                input_ids=tokens[None],
                position_ids=positions[None],
                # With no mask, transformers would look for packed sequences in the positions.
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
                return_dict=True,
                **({"logits_to_keep": rows} if chooses else {}),
                **more,
            ).logits[0, :, : self.vocab]
        return logits if chooses else logits[rows]

    @torch.inference_mode()
    def verify(self, open_backend: Callable[[CacheShape], Backend]) -> None:
        """Run two sequences in uneven pieces, and compare with the model's own forward pass."""
        shape = CacheShape(len(self.scorings), self.kv_heads, self.head_size, 2, 16, self.dtype)
        model, tokens = Adapter(self, open_backend(shape)), self._tokens.cpu().numpy()
        actual = torch.empty_like(self._expected[..., : self.vocab])
        for pieces in ([(0, 0, 3), (1, 0, 2)], [(1, 2, TRIAL_TOKENS), (0, 3, TRIAL_TOKENS)]):
            rows = np.concatenate([tokens[one, start:stop] for one, start, stop in pieces])
            chunks = [(start, stop - start, stop - start) for _, start, stop in pieces]
            tables = [one for one, _, _ in pieces]
            model.forward(Batch(*(np.asarray(part, np.int32) for part in (rows, chunks, tables))))
            parts = model.logits(0, len(rows)).split([count for _, count, _ in chunks])
            for (one, start, stop), part in zip(pieces, parts, strict=True):
                actual[one, start:stop] = part
        expected = self._expected[..., : self.vocab]
        if not expected.isfinite().all():
            raise ValueError("its own logits are not finite, so it cannot be checked")
        # A quantile, since rounding may send a token to another expert. GPUs may use TF32.
        error = ((actual - expected).std(2) / expected.std(2).clamp(min=1e-6)).quantile(0.75)
        tolerance = 0.2 if self.dtype.itemsize == 2 else 3e-4 if actual.is_cpu else 2e-2
        if not error <= tolerance:
            raise ValueError(
                "on shared blocks it does not match its own forward pass: it counts positions "
                "itself, or mixes tokens outside plain attention"
            )

    @torch.inference_mode()
    def _survey(self, **more: Any) -> Survey:
        survey, positions = Survey(self.context), torch.arange(TRIAL_TOKENS, device=self.device)
        self.run(survey, self._tokens[0], positions, positions[-1:], **more)
        return survey

    def _check_positions(self, survey: Survey) -> None:
        """Some models scale queries by their cache's length, from thousands of tokens on."""
        name = "cache" if "cache" in self._arguments else "past_key_values"
        late = self._survey(**{name: LongCache(self.context - TRIAL_TOKENS)})
        for (q, _, _), (late_q, _, _) in zip(survey.inputs, late.inputs, strict=True):
            if (q - late_q).float().norm() > 1e-2 * q.float().norm():
                raise ValueError("it takes positions from its cache, not from position_ids")


class Adapter:
    def __init__(self, network: Network, backend: Backend) -> None:
        self._network = network
        self._backend = backend
        self._logits = torch.empty(0)

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        targets = self._network.module.state_dict()
        for name, tensor in tensors:
            targets[name].copy_(tensor)

    def forward(self, batch: Batch) -> None:
        self._backend.prepare(batch)
        outputs = batch.output_rows()
        arrays = batch.tokens, batch.positions(), outputs if len(outputs) else np.zeros(1)
        inputs = (upload(array.astype(np.int64), self._network.device) for array in arrays)
        self._logits = self._network.run(_Pass(self._backend, self._network.scorings), *inputs)

    def logits(self, first: int, count: int) -> Tensor:
        return self._logits[first : first + count].float()


class _Pass:
    """A socket on the backend. A layer of the cache is a call of the attention function."""

    def __init__(self, backend: Backend, scorings: list[Scoring]) -> None:
        self._backend = backend
        self._layers = enumerate(scorings)

    def mask(self, **arguments: Any) -> Tensor | None:
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        (layer, scoring), size = next(self._layers), self._backend.shape.head_size
        wide_q, wide_k, wide_v = (
            x.contiguous() if x.shape[2] == size else functional.pad(x, (0, size - x.shape[2]))
            for x in (q, k, v)
        )  # Zeros change no score.
        out = self._backend.attend(layer, wide_q, wide_k, wide_v, scoring)
        return out[..., : v.shape[2]].to(v.dtype)


@torch.inference_mode(False)  # Or `load` could not write to the copy outside that mode.
def _copy(live: LiveModel, device: torch.device, dtype: torch.dtype) -> Any:
    config = deepcopy(live.config)
    config._attn_implementation = "eager"
    config.output_attentions = config.output_hidden_states = False
    config.return_dict = True
    if device.type == "cpu":
        config._experts_implementation = "eager"
    with torch.random.fork_rng([]), torch.device("meta"):
        module = type(live.model)(config).eval()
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

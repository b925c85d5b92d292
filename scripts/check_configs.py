"""Hold a few layers of published models, at full width and with random weights, to transformers.

    python scripts/check_configs.py FOLDER [NAME ...] [--backend torch] [--backend native]

FOLDER has each model's config.json as NAME.json. Each is cut to one layer of each kind, saved, and
sampled from in float32. The exit status is 1 if one builds no spec or is off by more than 1e-3.
"""

import argparse
import gc
import json
import random
import sys
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kvfork import LLM, SamplingParams
from kvfork.models.families import FAMILIES, WRAPPERS, spec_of, spec_of_loaded
from kvfork.models.spec import AttentionSpec

TOLERANCE = 1e-3
SHORT, LONG, NEW = 150, 2100, 16
LEAST_VOCAB, LEAST_EXPERTS = 8192, 16
EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"


def text_of(values: dict) -> dict:
    return values.get("text_config", values)


def config_of(values: dict):
    return AutoConfig.for_model(**deepcopy(values))


def cut(values: dict, parameters: float) -> tuple[dict, list[str]]:
    """The config of a few layers, and what else had to shrink."""
    kinds = getattr(config_of(values).get_text_config(), "layer_types", None) or [None]
    kinds, values = list(dict.fromkeys(kinds)), deepcopy(values)
    text = text_of(values)
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"], kinds = len(kinds), kinds * 2
    text.update(num_hidden_layers=len(kinds), pad_token_id=0)
    if len(kinds) > 1:
        text["layer_types"] = kinds
    else:
        text.pop("layer_types", None)
    if dense := text.keys() & {"first_k_dense_replace", "num_dense_layers"}:
        text |= dict.fromkeys(dense, len(kinds) - 1)  # Or no layer that is left would have experts.
    values.pop("quantization_config", None)
    for tower in filter(None, map(values.get, ("vision_config", "audio_config"))):
        tower.update({key: 1 for key in ("depth", "num_hidden_layers") if key in tower})

    shrunk = {}
    while (spec := spec_of(values)).parameters > parameters:
        if spec.vocab > 2 * LEAST_VOCAB:
            keys = {"vocab_size", *text.keys() & {"vocab_size_per_layer_input"}}
            shrunk |= dict.fromkeys(keys, spec.vocab // 2)
        elif keys := {key for key in EXPERTS if (text.get(key) or 0) >= 2 * LEAST_EXPERTS}:
            shrunk |= {key: text[key] // 2 for key in keys}
        else:
            break
        text.update(shrunk)
    return values, [f"{key} {value}" for key, value in sorted(shrunk.items())]


def save(values: dict, folder: Path, auto) -> None:
    torch.manual_seed(0)
    model = auto.from_config(config_of(values), dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # Slow decay, so that a wrong state shows for long.
            tensor.normal_(-4.0, 1.0)
        elif tensor.squeeze().ndim < 2 or "conv" in name.split(".")[-2]:
            tensor += 0.2 * torch.randn_like(tensor)  # Norms and biases start as 1 and 0.
    model.save_pretrained(folder, max_shard_size="500MB")
    (folder / "config.json").write_text(json.dumps(values))  # In its published form.


def prompt_length(spec) -> int:
    """Long for recurrent layers, and past any window that is no longer than that."""
    mixers = [layer.mixer for layer in spec.layers]
    if not all(isinstance(mixer, AttentionSpec) for mixer in mixers):
        return LONG
    return SHORT + max((m.window for m in mixers if m.window and m.window < LONG), default=0)


def sample(folder: Path, backend: str, prompt: list[int]):
    """The first of two, which has to copy what they share."""
    # Hot, or a random model with a tied head repeats its token, at a logprob that is always 0.
    params = SamplingParams(n=2, max_tokens=NEW, seed=0, ignore_eos=True, temperature=1e3)
    with LLM(str(folder), backend=backend, dtype="float32", kv_memory="512MiB") as llm:
        if llm.implementation != "tuned":
            raise ValueError("it ran in the transformers fallback")
        return llm.generate([prompt], params)[0].outputs[0]


@torch.inference_mode()
def check(
    values: dict, backends: list[str], tokens: int | None, parameters: float
) -> tuple[bool, str]:
    if spec_of_loaded(config_of(values)) != spec_of(values):
        return False, "transformers reads the config otherwise"
    values, shrunk = cut(values, parameters)
    spec = spec_of(values)
    auto = AutoModelForImageTextToText if "text_config" in values else AutoModelForCausalLM
    prompt = random.Random(0).choices(range(3, LEAST_VOCAB), k=tokens or prompt_length(spec))
    with TemporaryDirectory() as name:
        save(values, Path(name), auto)
        outputs = {}
        for backend in backends:
            gc.collect()
            outputs[backend] = sample(Path(name), backend, prompt)
        gc.collect()
        model = auto.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    expected = {}
    for drawn in {tuple(output.token_ids) for output in outputs.values()}:
        inputs = torch.tensor([[*prompt, *drawn[:-1]]])
        logits = model(inputs, logits_to_keep=NEW, use_cache=False).logits[0]
        expected[drawn] = logits.log_softmax(1)[range(NEW), drawn]
    errors = {
        backend: (torch.tensor(one.token_logprobs) - expected[tuple(one.token_ids)]).abs().max()
        for backend, one in outputs.items()
    }
    facts = [f"{backend} off by {error:.1e}" for backend, error in errors.items()]
    facts += [f"layers {len(spec.layers)}", f"{len(prompt)} + {NEW} tokens", *shrunk]
    return all(error <= TOLERANCE for error in errors.values()), ", ".join(facts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--backend", action="append", help="may be given more than once")
    parser.add_argument("--tokens", type=int, help="the prompt's length")
    parser.add_argument(
        "--parameters",
        type=float,
        default=1.1e9,
        help="above this many, the vocabulary and then the experts shrink; each takes 4 bytes",
    )
    arguments = parser.parse_args()
    backends = arguments.backend or ["auto"]
    paths = {path.stem: path for path in sorted(arguments.folder.glob("*.json"))}
    if not paths:
        parser.error(f"{arguments.folder} has no .json file")
    if unknown := set(arguments.names) - paths.keys():
        parser.error(f"{arguments.folder} has no {min(unknown)}.json")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = False
    for name in arguments.names or paths:
        values = json.loads(paths[name].read_text())
        if values.get("model_type") not in {*FAMILIES, *WRAPPERS}:
            print(f"{name}: skipped, since {values.get('model_type')} has no family", flush=True)
            continue
        try:
            passed, facts = check(values, backends, arguments.tokens, arguments.parameters)
        except ValueError as error:
            passed, facts = False, str(error)
        print(f"{name}: {'ok' if passed else 'FAILED'}: {facts}", flush=True)
        failed |= not passed
        gc.collect()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

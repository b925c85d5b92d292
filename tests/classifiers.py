"""Tiny random reward models, and transformers as the oracle on them."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from families import CASES
from safetensors.torch import load_file, save_file
from tiny import EOS, SIZES, randomise, tiny_tokenizer
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

_FOLDER = TemporaryDirectory()
LABELS = ["bad", "fair", "good"]


def classifier(name="llama2", per_token=False, seed=0, **more):
    """Of a case of `families`, or else of a model type. It pads with its EOS, as many do."""
    kind, settings = deepcopy(CASES.get(name, (name, {})))
    settings.pop("shard", None)
    settings = SIZES | settings | {"pad_token_id": EOS, "id2label": dict(enumerate(LABELS))} | more
    auto = AutoModelForTokenClassification if per_token else AutoModelForSequenceClassification
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **settings)
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    randomise(model)
    return model.eval()


def save(model):
    folder = mkdtemp(dir=_FOLDER.name)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@cache
def judge():
    """A Llama and its folder. Tests must change neither."""
    return (model := classifier()), save(model)


def with_head(model, architecture, head):
    """The folder of a causal model, as a class that transformers may lack would have saved it."""
    folder = Path(save(model))
    weights, config = folder / "model.safetensors", folder / "config.json"
    own = {f"score.{name}": tensor for name, tensor in head.state_dict().items()}
    save_file({name: one.clone() for name, one in load_file(weights).items()} | own, weights)
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"architectures": [architecture]})
    )
    return str(folder)


@torch.no_grad()
def rewards_under(model, prompts):
    """Each prompt runs alone."""
    rows = [model(input_ids=torch.tensor([one]), use_cache=False).logits[0] for one in prompts]
    return torch.stack([row[-1] if row.ndim == 2 else row for row in rows]).float()


def assert_close(found, expected, tolerance=1e-3):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)

"""A live model of each family and wrapper: new weights, PEFT and the drop-in."""

from copy import deepcopy

import pytest
import torch
from checkpoints import assert_runs_as
from families import BEYOND_LLAMA, saved
from peft import LoraConfig, get_peft_model
from tiny import prompt_of, reference
from wrappers import WRAPPED, build_wrapper

from kvfork import hf_generate

PROMPTS = [prompt_of(21), prompt_of(5)]
INPUTS = {
    "input_ids": torch.tensor([[0] * (21 - len(p)) + p for p in PROMPTS]),
    "attention_mask": torch.tensor([[0] * (21 - len(p)) + [1] * len(p) for p in PROMPTS]),
}


@pytest.fixture(params=[*BEYOND_LLAMA, *(f"in {kind}" for kind in WRAPPED)])
def model(request):
    name = request.param
    return build_wrapper(name[3:]) if name[:3] == "in " else deepcopy(reference(saved(name)))


def train(model):
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) * 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.grid(10)
def test_new_weights(make_llm, model):
    torch.manual_seed(0)
    llm = make_llm(model)
    assert llm.implementation == "tuned"
    assert_runs_as(llm, model)
    train(model)
    llm.load_weights(model.state_dict())
    assert_runs_as(llm, model)
    linear = [n for n, one in model.named_modules() if type(one) is torch.nn.Linear and "." in n]
    model = get_peft_model(model, LoraConfig(target_modules=linear)).eval()
    train(model)
    llm.load_weights(model)
    assert_runs_as(llm, model)
    with pytest.raises(ValueError, match="pass the model itself"):
        llm.load_weights(model.state_dict())


def test_a_wrapper_refuses_what_does_not_fit(make_llm):
    model, norm = build_wrapper("gemma3"), "model.language_model.norm.weight"
    llm, good = make_llm(model), model.state_dict()
    for bad, message in [
        (good | {"model.language_model.extra.weight": good[norm]}, "unknown tensor name"),
        (good | {"model.langauge_model.norm.weight": good[norm]}, "unknown tensor name"),
        (good | {norm: good[norm][1:]}, "norm.weight has shape"),
        (build_wrapper("gemma3", attention_bias=True), "attention_bias True, not False"),
        (build_wrapper("gemma3", attention_bias=True).state_dict(), "unknown tensor name .*bias"),
        (build_wrapper("gemma3", sliding_window=5), "sliding_window 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.load_weights(bad)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}])
@pytest.mark.grid(28)
def test_the_drop_in(model, options):
    # In transformers, padding reaches LFM2's convolutions through their biases.
    rows = 1 if "lfm2" in model.config.model_type else 2
    inputs, results = {name: one[:rows] for name, one in INPUTS.items()}, []
    for more in ({}, {"custom_generate": hf_generate}):
        torch.manual_seed(0)
        options |= {"num_return_sequences": 3, "max_new_tokens": 6, "pad_token_id": 0}
        results.append(model.generate(**inputs, **options, **more))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("kind", "name"), [("gemma3", "token_type_ids"), ("qwen3_vl", "mm_token_type_ids")]
)
def test_the_drop_in_takes_what_a_processor_gives_for_text(kind, name):
    model, types = build_wrapper(kind), torch.zeros_like(INPUTS["input_ids"])
    arguments = INPUTS | {name: types, "max_new_tokens": 4}
    expected = model.generate(**arguments)
    assert torch.equal(model.generate(**arguments, custom_generate=hf_generate), expected)
    types[0, 3] = 1
    with pytest.raises(ValueError, match=name):
        model.generate(**arguments, custom_generate=hf_generate)


def test_the_drop_in_refuses_images():
    model, pixels = build_wrapper("gemma3"), torch.zeros(1, 3, 32, 32)
    with pytest.raises(ValueError, match="image"):
        model.generate(
            torch.tensor([[5]]), pixel_values=pixels, max_new_tokens=2, custom_generate=hf_generate
        )

import pytest
from checkpoints import assert_runs_as, configure
from families import LONGROPE
from tiny import prompt_of, reference, save_tiny

from kvfork import LLM, SamplingParams

IMPLEMENTATIONS = {"qwen2": "tuned", "olmo2": "transformers"}


def assert_context(llm, tokens):
    [result] = llm.generate([prompt_of(tokens - 3)], SamplingParams(ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 3
    with pytest.raises(ValueError, match=f"context holds {tokens}"):
        llm.generate([prompt_of(tokens)])


@pytest.mark.parametrize("kind", IMPLEMENTATIONS)
def test_max_model_len(make_llm, tmp_path, kind):
    llm = make_llm(save_tiny(tmp_path, kind), max_model_len=40)
    assert llm.implementation == IMPLEMENTATIONS[kind]
    assert_context(llm, 40)
    with pytest.raises(ValueError, match=r"max_model_len is 513, but .* 512"):
        LLM(tmp_path, max_model_len=513)


@pytest.mark.parametrize("kind", IMPLEMENTATIONS)
@pytest.mark.parametrize(("stated", "context"), [(40, 128), (200, 200)])
def test_yarn_added_to_a_config(make_llm, tmp_path, kind, stated, context):
    folder = save_tiny(tmp_path, kind, max_position_embeddings=stated)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    configure(folder, rope_parameters=..., rope_theta=1e6, rope_scaling=yarn)
    llm = make_llm(folder)
    assert_context(llm, context)
    assert_runs_as(llm, reference(folder), context)


@pytest.mark.parametrize(("activation", "way"), [("silu", "tuned"), ("relu", "transformers")])
def test_longrope_runs_within_its_original_length(make_llm, tmp_path, activation, way):
    settings = {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 48}
    settings |= {"rope_parameters": dict(LONGROPE), "hidden_act": activation, "pad_token_id": 0}
    llm = make_llm(folder := save_tiny(tmp_path, "phi3", **settings))
    assert llm.implementation == way
    assert_context(llm, 48)
    assert_runs_as(llm, reference(folder), 48)

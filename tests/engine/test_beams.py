import pytest
import torch
from tiny import END_OF_TURN, EOS, assert_exact, prompt_of, reference

from kvfork import BeamSearchParams, SamplingParams

STOPS = list(range(10, 40))  # So many that beams end early.
PROMPTS = [prompt_of(21), prompt_of(5)]


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("length_penalty", [0, 1, 2])
@pytest.mark.parametrize("width", [2, 3, 5, 8, 16])
@pytest.mark.slow
@pytest.mark.grid(15)
def test_beams_and_scores_are_transformers(
    make_llm, tiny_model, backend, width, length_penalty, early_stopping
):
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    params = BeamSearchParams(beam_width=width, max_tokens=14, stop_token_ids=STOPS, **options)
    llm = make_llm(backend=backend)
    results = llm.beam_search(PROMPTS, params)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = reference(tiny_model).generate(
            torch.tensor([prompt]), num_beams=width, num_return_sequences=width, max_new_tokens=14,
            eos_token_id=[EOS, END_OF_TURN, *STOPS], pad_token_id=EOS, output_scores=True,
            return_dict_in_generate=True, **options,
        )  # fmt: skip
        rows = expected.sequences[:, len(prompt) :]
        beams = [
            row[used >= 0].tolist() for row, used in zip(rows, expected.beam_indices, strict=True)
        ]
        assert [output.token_ids for output in result.outputs] == beams
        scores = expected.sequences_scores.tolist()
        assert [output.score for output in result.outputs] == pytest.approx(scores, abs=1e-3)
    assert llm.stats().blocks_used == 0


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
def test_width_one_is_greedy(make_llm, length_penalty):
    llm, common = make_llm(), {"max_tokens": 30, "stop_token_ids": STOPS}
    beams = BeamSearchParams(beam_width=1, length_penalty=length_penalty, **common)
    for prompt in PROMPTS:
        [beam] = llm.beam_search([prompt], beams)[0].outputs
        [greedy] = llm.generate([prompt], SamplingParams(temperature=0, **common))[0].outputs
        assert vars(beam) == vars(greedy) | {"score": beam.score}
        assert beam.finish_reason == "stop"


@pytest.mark.parametrize("options", [{}, {"prefix_cache": False}, {"share": False}], ids=str)
def test_a_pool_for_one_beam_gives_the_same_beams(make_llm, tiny_model, options):
    params = BeamSearchParams(beam_width=6, max_tokens=20)
    [expected] = make_llm().beam_search(PROMPTS[:1], params)
    assert_exact(tiny_model, expected)
    assert expected.memory["total_physical_blocks"] < expected.memory["total_logical_blocks"]
    assert (
        make_llm(num_blocks=3, **options).beam_search(PROMPTS, params)[0].outputs
        == expected.outputs
    )


def test_a_beam_that_cannot_fit(make_llm):
    llm = make_llm(num_blocks=2)
    with pytest.raises(ValueError, match=r"prompt 0: needs 53 tokens.*pool holds 32"):
        llm.beam_search(PROMPTS, BeamSearchParams())
    with pytest.raises(ValueError, match="beam_width"):
        BeamSearchParams(beam_width=0)
    assert llm.stats().tokens_computed == 0

"""Files made while a model ran in the transformers fallback serve now that it has a family."""

from copy import deepcopy

import pytest
import torch
from checkpoints import rewrite
from families import CASES
from tiny import prompt_of, save_tiny

from kvfork import SamplingParams
from kvfork.frontends.batch.digests import digests_of
from kvfork.models.families import FAMILIES

PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)


@pytest.mark.parametrize("name", ["gemma4_unified", "glm4_moe", "granite", "mixtral", "olmo3"])
def test_branches_open_and_a_batch_job_knows_its_model(make_llm, monkeypatch, tmp_path, name):
    kind, settings = deepcopy(CASES[name])
    if name == "gemma4_unified":
        # The fallback needs equal heads, and has the root of the width as bfloat16 rounds it.
        settings |= {"hidden_size": 36, "global_head_dim": 10, "num_global_key_value_heads": 2}
    folder = save_tiny(tmp_path / "model", kind, dtype=torch.bfloat16, **settings)
    wide = ("layernorm.weight", "e_score_correction_bias", "mlp.gate.weight")
    if name in (
        "glm4_moe",
        "olmo3",
    ):  # transformers rounds most such tensors to the config's dtype.
        rewrite(
            folder,
            lambda all: {k: v.float() + 1e-5 if k.endswith(wide) else v for k, v in all.items()},
        )
    with monkeypatch.context() as earlier:
        earlier.delitem(FAMILIES, kind)
        then = make_llm(folder, dtype="float32")
    now = make_llm(folder, dtype="float32")
    assert (then.implementation, now.implementation) == ("transformers", "tuned")
    assert digests_of(now.client) == digests_of(then.client)
    branches = then.branch(prompt_of(30)).fork(2)
    then.extend(branches, PARAMS)
    then.save(branches, tmp_path / "tree")
    found, expected = now.extend(now.load(tmp_path / "tree"), PARAMS), then.extend(branches, PARAMS)
    for one, other in zip(found, expected, strict=True):
        assert one.token_ids == other.token_ids
        assert one.token_logprobs == pytest.approx(other.token_logprobs, abs=1e-3)

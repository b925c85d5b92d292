import json

import pytest
from checkpoints import rewrite
from release import trees
from release.checkpoint import KINDS, save_checkpoint
from release.pinned import DATA, assert_keeps, pinned
from tiny import reference_logprobs

from kvfork import LLM

FOLDER = DATA / "f0aa05d"
pytestmark = pytest.mark.parametrize("kind", KINDS)


def test_a_saved_tree_opens_whole_and_goes_on_alike(tmp_path, kind, backend):
    with LLM(save_checkpoint(tmp_path, kind), backend=backend, num_blocks=64) as llm:
        tree = llm.load(FOLDER / f"tree.{kind}.safetensors")
        llm.save(tree, again := tmp_path / "again")
        for one in tree, llm.load(again):
            assert_keeps(trees.go_on(llm, one), pinned("f0aa05d", "trees")[kind])


def test_version_1_gives_no_wrong_logprob_on_a_model_that_it_cannot_tell_apart(tmp_path, kind):
    model, name = save_checkpoint(tmp_path, kind), "model.layers.1.self_attn.k_proj.weight"
    rewrite(tmp_path, lambda tensors: tensors | {name: -tensors[name]})
    config = json.loads((tmp_path / "config.json").read_text()) | {"rope_theta": 50.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with LLM(model, num_blocks=64) as llm:
        branch = llm.load(FOLDER / f"tree.{kind}.safetensors")[1]
        expected = reference_logprobs(model, branch.token_ids, [5, 6, 7])
        assert llm.logprobs(branch, [[5, 6, 7]])[0] == pytest.approx(expected, abs=1e-3)


def test_version_1_still_refuses_most_other_weights(tmp_path, kind):
    model, name = save_checkpoint(tmp_path, kind), "model.embed_tokens.weight"
    rewrite(tmp_path, lambda tensors: tensors | {name: tensors[name] + 0.1})
    with LLM(model, num_blocks=64) as llm, pytest.raises(ValueError, match="other weights"):
        llm.load(FOLDER / f"tree.{kind}.safetensors")

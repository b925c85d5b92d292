import pytest
from release.interface import describe
from release.pinned import each_pinned

from kvfork import LLM

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
# On a CPU, None means what 512 did.
CHANGED_DEFAULTS = {(name, "max_batch_tokens"): "None" for name in ("LLM", "AsyncLLM")}


@pytest.fixture(scope="module")
def names():
    return describe()


@each_pinned("interface")
def test_a_call_that_worked_means_the_same(names, name, old):
    new = names[name]
    if old is None:
        assert new is None
        return
    old = [[*one[:2], CHANGED_DEFAULTS.get((name, one[0]), one[2])] for one in old]
    required = {one[0] for one in old if one[2] is None}  # These may gain a default.
    new = [[*one[:2], None] if one[0] in required else one for one in new]
    positional = [parameter for parameter in old if parameter[1] in POSITIONAL]
    assert new[: len(positional)] == positional
    assert [parameter for parameter in old if parameter not in new] == []
    added = [parameter for parameter in new if parameter not in old]
    assert [name for name, kind, default in added if not default and kind not in VARIADIC] == []


def test_an_llm_and_a_branch_are_context_managers(release_model):
    with LLM(release_model, backend="torch", num_blocks=8) as llm, llm.branch("one") as root:
        assert llm.backend == "torch"
        assert llm.tokenizer.decode(root.token_ids) == "<s>one"

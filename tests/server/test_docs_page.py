import pytest
from snippets import run_page


def test_the_clients_in_the_docs(serve, trained, smol):
    port = serve(admin_key="secret").port
    names = run_page("server", {":8000": f":{port}", smol: "tiny"}, policy=trained())
    assert [choice.index for choice in names["answer"].choices] == list(range(8))
    assert names["version"] == 1


def test_the_official_clients_in_the_docs_for_agents(serve):
    replacements = {":8000": f":{serve().port}", '"smol"': '"tiny"'}
    names = run_page("agents", replacements, only=slice(2))
    shared = names["plan"].usage.total_tokens
    assert names["forks"][1].usage.input_tokens_details.cached_tokens >= shared - 1
    assert names["message"].content[0].type == "text"


@pytest.mark.slow
def test_the_frameworks_in_the_docs_for_agents(serve, smol, monkeypatch, tmp_path):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")  # Or DSPy downloads a price list.
    monkeypatch.chdir(tmp_path)  # Inspect writes its logs here.
    for framework in "agents", "dspy", "inspect_ai":
        pytest.importorskip(framework)
    port = serve({"model": smol}).port
    names = run_page("agents", {":8000": f":{port}", '"smol"': '"tiny"'})
    assert (names["run"].last_agent.name, names["run"].final_output) == ("forecaster", "4 mm")
    assert [type(text) for text in names["texts"]] == [str]
    assert names["log"].status == "success"

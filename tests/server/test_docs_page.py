from snippets import run_page


def test_the_client_in_the_docs(served, smol):
    answer = run_page("server", {":8000": f":{served.port}", smol: "tiny"})["answer"]
    assert [choice.index for choice in answer.choices] == list(range(8))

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

from snippets import run_page


def test_the_clients_in_the_docs(serve, trained, smol):
    port = serve(admin_key="secret").port
    names = run_page("server", {":8000": f":{port}", smol: "tiny"}, policy=trained())
    assert [choice.index for choice in names["answer"].choices] == list(range(8))
    assert names["version"] == 1

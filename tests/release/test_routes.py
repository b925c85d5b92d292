import pytest
from release import routes
from release.pinned import assert_keeps, pinned


@pytest.fixture(scope="module")
def port(release_model):
    with routes.serving(release_model) as port:
        yield port


@pytest.mark.parametrize("name", routes.REQUESTS)
def test_a_request_gets_the_same_reply(port, name):
    assert_keeps(routes.reply(port, name), pinned("replies")[name])


@pytest.mark.parametrize("part", [routes.fields, routes.metrics, routes.streamed_chat])
def test_the_server_keeps(port, part):
    assert_keeps(part(port), pinned("server")[part.__name__])

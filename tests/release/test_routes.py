import pytest
from release import routes
from release.pinned import assert_keeps, each_pinned


@pytest.fixture(scope="module")
def port(release_model):
    with routes.serving(release_model) as port:
        yield port


@each_pinned("replies")
def test_a_request_gets_the_same_reply(port, name, old):
    assert_keeps(routes.reply(port, name), old)


@each_pinned("server")
def test_the_server_keeps(port, name, old):
    assert_keeps(getattr(routes, name)(port), old)

"""These tests hold later code to each release, through the public interface alone."""

import pytest

pytest.register_assert_rewrite("release.pinned")

from release.pinned import RELEASES  # noqa: E402


@pytest.fixture(scope="session")
def release_model(tmp_path_factory):
    from release.checkpoint import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("release"))


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param

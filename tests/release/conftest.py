"""These tests hold later code to release 0.1.0, through the public interface alone."""

import pytest

pytest.register_assert_rewrite("release.pinned")


@pytest.fixture(scope="session")
def release_model(tmp_path_factory):
    from release.checkpoint import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("release"))

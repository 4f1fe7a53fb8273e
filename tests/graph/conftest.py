from tests.train.conftest import _one_thread  # noqa: F401

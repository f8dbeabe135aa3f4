from tests.store.conftest import session, trio  # noqa: F401

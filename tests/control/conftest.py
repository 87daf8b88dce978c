from tests.strategies.conftest import api

__all__ = ["api"]

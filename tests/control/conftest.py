from tests.strategies.conftest import api, warnings

__all__ = ["api", "warnings"]

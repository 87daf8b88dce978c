import logging

import pytest

from tests.strategies.harness import APIS


@pytest.fixture(params=APIS, ids=lambda api: api.name)
def api(request):
    return request.param


@pytest.fixture
def warnings(caplog):
    """A function that returns the warnings that this package has logged."""
    caplog.set_level(logging.INFO, logger="flwr")
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.levelno >= logging.WARNING and record.module == "reporting"
    ]

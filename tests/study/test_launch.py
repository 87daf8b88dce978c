"""Mistakes in where a study should run are named before any process starts."""

import pytest

from tests.private_flower import free_port
from unbitrium_flwr.study import run_study

STUDY = {"seeds": [0], "model": "logistic", "arms": [{}]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray_address": "127.0.0.1:{port}"}, "no Ray cluster answers at 127.0.0.1"),
        ({"ray_address": "127.0.0.1"}, "write HOST:PORT"),
        ({"federation_config": "num-supernode=4"}, "Did you mean 'num-supernodes'"),
        ({"federation_config": "client-resources-num-gpus='all'"}, "cannot be 'all'"),
        ({"federation_config": "many"}, "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    options = {key: text.format(port=free_port()) for key, text in options.items()}
    with pytest.raises((RuntimeError, ValueError), match=message):
        run_study(STUDY, tmp_path, quiet=True, **options)
    assert not (tmp_path / "flower.log").exists()

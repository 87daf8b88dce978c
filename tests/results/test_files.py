import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from unbitrium_flwr.results.files import read_records, write_records


def test_records_of_every_kind_come_back_as_they_were(tmp_path):
    arrays = {"z": np.asfortranarray(np.arange(6.0).reshape(2, 3)), "count": np.array(7)}
    arrays["none"] = np.zeros((0, 2), np.float16)
    config = {"raw": b"\xff\x00", "raws": [b"a", b""], "on": True, "text": "μ"}
    records = RecordDict(
        {
            "arrays": ArrayRecord({name: Array(array) for name, array in arrays.items()}),
            "config": ConfigRecord(config),
            "metrics": MetricRecord({"n": 1, "losses": [0.1, 2.0]}),
        }
    )
    write_records(tmp_path / "state", records)
    read = read_records(tmp_path / "state")
    assert list(read["arrays"]) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(read["arrays"][name].numpy(), array, strict=True)
    assert dict(read.config_records["config"]) == config
    assert dict(read.metric_records["metrics"]) == {"n": 1, "losses": [0.1, 2.0]}


def test_one_flipped_bit_is_noticed(tmp_path):
    path = tmp_path / "state"
    write_records(path, RecordDict({"arrays": ArrayRecord([np.ones(4)])}))
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ValueError, match="state is damaged"):
        read_records(path)

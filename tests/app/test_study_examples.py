import os
import random
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from tests.in_process import run_study_here, series
from tests.private_flower import ROOT
from unbitrium_flwr.study import check_algorithm, write_report


def config_of(example):
    folder = ROOT / "examples" / example
    return tomllib.loads((folder / "study.toml").read_text()) | {"code-dir": str(folder)}


def test_the_main_table(tmp_path):
    config = config_of("main_table")
    assert len((ROOT / "examples/main_table/mine.py").read_text().splitlines()) < 60
    shorter = {"seeds": [0, 1], "num-server-rounds": 2, "fraction-train": 0.2, "local-epochs": 1}
    run_study_here(config | shorter, tmp_path)
    write_report(tmp_path, quiet=True)
    table = pd.read_csv(tmp_path / "summary.csv").set_index("arm")
    assert list(table.index) == ["FedAvg", "FedProx", "FedAdam", "SCAFFOLD", "MOON", "Ours"]
    assert set(table["lr"]) <= set(config["tune"]["lr"])

    ours = {key: value for key, value in config["arms"][-1].items() if key != "name"}
    check_algorithm(ours, like_fedavg={"options": {"weight": 0.0}}, code_dir=config["code-dir"])


# Found before the tests move the cache.
HUB_CACHE = Path(os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")) / "hub"
TOPICS = [
    "election president treaty minister embassy parliament",
    "football coach tournament striker league stadium",
    "shares profit merger investors earnings bank",
    "software chip internet laptop satellite robot",
]


def test_lora_trains_and_stores_only_its_adapters(tmp_path, monkeypatch):
    from huggingface_hub import try_to_load_from_cache

    monkeypatch.syspath_prepend(ROOT / "examples" / "lora")
    news = pytest.importorskip("news")
    weights = try_to_load_from_cache(news.PRETRAINED, "model.safetensors", cache_dir=HUB_CACHE)
    if not weights:
        pytest.skip(f"needs `hf download {news.PRETRAINED}`")
    monkeypatch.setattr(news, "PRETRAINED", str(Path(weights).parent))
    rng = random.Random(0)
    for split, count in (("train", 64), ("test", 24)):
        rows = [(" ".join(rng.sample(TOPICS[n % 4].split(), 3)), n % 4) for n in range(count)]
        (tmp_path / "texts").mkdir(exist_ok=True)
        pd.DataFrame(rows, columns=["text", "label"]).to_csv(
            tmp_path / "texts" / f"{split}.csv", index=False
        )
    shorter = {"seeds": [0], "arms": [{}], "num-server-rounds": 2, "batch-size": 8, "lr": 0.02}
    clients = {"num-clients": 2, "fraction-train": 1.0, "mixture": "dirichlet:100"}
    config = config_of("lora") | shorter | clients | {"data-dir": str(tmp_path / "texts")}
    store = run_study_here(config, tmp_path / "out").runs[0].store(tmp_path / "out")
    assert series(store, "accuracy")[0] < 0.5 and series(store, "accuracy")[-1] > 0.8
    trained = 6 * 2 * 2 * 4 * 384 + 4 * 385
    assert sum(a.numpy().size for a in store.checkpoint()["model"].values()) == trained
    assert store.model_file.stat().st_size < 4.5 * trained

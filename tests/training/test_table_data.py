"""CSV and Parquet files as data sets."""

import numpy as np
import pandas as pd
import pytest

from tests.in_process import run_study_here
from unbitrium_flwr.cli import main
from unbitrium_flwr.study import load_rounds
from unbitrium_flwr.training.data import load_dataset
from unbitrium_flwr.training.data.cache import open_shared, share

SMALL = """site,dose,colour,part,outcome
007,1000.5,red,train,no
007,3000.5,None,train,yes
NA,,red,train,yes
NA,2000.5,,train,no
NA,9000.5,green,test,yes
B,?,red,test,no
"""
COLUMNS = {"label_column": "outcome", "client_column": "site"}


def load(tmp_path, content, **options):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    (tmp_path / "sites.csv").write_text(content, encoding="utf-8", newline="")
    return load_dataset("sites.csv", str(tmp_path), **COLUMNS | options)


def patients(rows=300):
    rng = np.random.default_rng(0)
    age, ward = rng.normal(6000, 1500, rows).round(1), rng.choice(["x", "y", "z"], rows)
    risk = (age - 6000) / 1500 + 2.0 * (ward == "x")
    return pd.DataFrame(
        {
            "site": rng.choice(["Oslo", "Köln", "Lyon"], rows, p=[0.6, 0.3, 0.1]),
            "age": np.where(rng.random(rows) < 0.05, np.nan, age),
            "ward": ward,
            "outcome": np.where(risk > 0.7, "ill", "well"),
        }
    ), risk


def test_columns_are_encoded_from_the_training_rows_alone(tmp_path):
    data = load(tmp_path, SMALL)
    assert data.feature_names == [
        *("dose", "dose is missing", "colour is missing", "colour = None", "colour = red")
    ]
    # The training doses, with their median in the gap, have a mean of 2000.5 and this spread.
    unit = 1000 / np.sqrt(500_000)
    train = [[-unit, 0, 0, 0, 1], [unit, 0, 0, 1, 0], [0, 1, 0, 0, 1], [0, 0, 1, 0, 0]]
    np.testing.assert_allclose(data.train_inputs, train, atol=1e-6)
    np.testing.assert_allclose(data.test_inputs, [[7 * unit, 0, 0, 0, 0], [0, 1, 0, 0, 1]], 1e-6)
    assert (data.class_names, data.train_labels.tolist()) == (["no", "yes"], [0, 1, 1, 0])
    assert (data.client_names, data.train_clients.tolist()) == (["007", "NA"], [0, 0, 1, 1])
    assert data.test_clients.tolist() == [1, -1]
    shared = open_shared(share(data))
    assert (shared.client_names, shared.feature_names) == (data.client_names, data.feature_names)


SAVED = {
    "excel": lambda t: (
        "\ufeff" + t.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    ),
    "tabs": lambda t: t.to_csv(index=False, sep="\t", na_rep="NA"),
    "thousands": lambda t: t.to_csv(index=False, float_format="{:,.1f}".format),
    "index": lambda t: t.to_csv(),
    "row numbers": lambda t: t.set_index(t.index + 1).to_csv(index_label="id"),
    "title": lambda t: "Patients,,,\n\n" + t.to_csv(index=False) + "\nSource: registry\n",
    "total": lambda t: t.to_csv(index=False) + f"Total,{t.age.sum():.1f},,\n",
    "joined": lambda t: t[:99].to_csv(index=False) + t[99:].to_csv(index=False),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_is_the_same_data(tmp_path, save):
    table, _ = patients()
    assert load(tmp_path, save(table)).fingerprint() == load(tmp_path, table).fingerprint()


@pytest.mark.parametrize("name", ["sites.parquet", "sites.csv.gz"])
def test_other_formats_are_the_same_data(tmp_path, name):
    table = patients()[0].astype({"ward": "category", "age": "Float64"})
    (table.to_parquet if "parquet" in name else table.to_csv)(tmp_path / name)
    data = load_dataset(name, code_dir=str(tmp_path), **COLUMNS)
    assert data.fingerprint() == load(tmp_path, table).fingerprint()


def test_a_fifth_of_each_clients_rows_of_each_class_is_held_out(tmp_path):
    table, _ = patients()
    data = load(tmp_path, table)
    assert data.client_names == ["Köln", "Lyon", "Oslo"]
    held_out = pd.crosstab(data.test_clients, data.test_labels).to_numpy()
    assert abs(held_out - pd.crosstab(table.site, table.outcome).to_numpy() / 5).max() < 1


def test_a_row_with_only_a_label_is_no_note(tmp_path):
    table = patients()[0][["outcome", "age", "ward"]]
    table.loc[[5, 298, 299], ["age", "ward"]] = None
    data = load(tmp_path, table, client_column="")
    assert len(data.train_labels) + len(data.test_labels) == 300


def test_real_targets_are_never_classes(tmp_path):
    table, risk = patients()
    for targets in (risk, np.rint(100 * risk)):
        with pytest.raises(ValueError, match='Set task = "regression"'):
            load(tmp_path, table.assign(outcome=targets))
        for kind in ("values", "auto"):
            data = load(tmp_path, table.assign(outcome=targets), targets=kind)
            assert not data.class_names
            found = np.concatenate([data.train_labels, data.test_labels])
            np.testing.assert_allclose(np.sort(found), np.sort(targets), rtol=1e-6)
    assert load(tmp_path, table.assign(outcome=np.sign(risk))).class_names == ["-1", "1"]


def test_modm_skews_a_regression_by_its_binned_targets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table, risk = patients(1000)
    table.assign(outcome=risk).to_csv("sites.csv")
    options = "--dataset sites.csv --label-column outcome --clients 10 --save split.npz"
    assert main(["partition", *options.split()]) == 0
    assert "800 of 800" in capsys.readouterr().out
    targets = load_dataset("sites.csv", label_column="outcome", targets="values").train_labels
    with np.load("split.npz") as saved:
        high = (targets[saved["rows"]] > np.median(targets)).reshape(10, -1).mean(axis=1)
        assert abs(high - saved["assignments"]).mean() < 0.05


def test_a_study_trains_on_a_tables_own_clients(tmp_path):
    patients()[0].to_csv(tmp_path / "sites.csv")
    config = {"dataset": "sites.csv", "label-column": "outcome", "client-column": "site"}
    config |= {"model": "logistic", "seeds": [0], "fraction-train": 1.0, "code-dir": str(tmp_path)}
    run_study_here(config | {"arms": [{}], "num-server-rounds": 5, "lr": 0.5}, tmp_path / "out")
    assert load_rounds(tmp_path / "out")["accuracy"].iloc[-1] > 0.9


def changed(row, column, value):
    table = patients()[0].astype(object)
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (SMALL, {"label_column": ""}, "set label-column to one of: site, dose, colour"),
        (SMALL, {"client_column": "sit"}, "client-column: .* Did you mean 'site'"),
        (SMALL, {"ignore_columns": ["dose", "colour"]}, "no column is left"),
        (SMALL, {"split_column": "colour"}, "line 2, column 'colour': 'red' is none of train"),
        (SMALL, {"targets": "values"}, "line 2, column 'outcome': 'no' is not a number"),
        (SMALL[:-8], {}, "line 7 has 4 cells"),
        (changed(3, "outcome", "NA"), {}, "line 5, column 'outcome': 'NA' is no label"),
        (changed(3, "outcome", "Ill"), {}, "'Ill' and 'ill' look like one class"),
        (changed(3, "ward", "x."), {}, "'x' and 'x.' look like one category of column 'ward'"),
        (changed(3, "site", ""), {}, "line 5, column 'site': '' is no client"),
        (changed(3, "age", "<5"), {}, "line 5, column 'age': '<5' is not a number"),
        (patients()[0].assign(share="5%"), {}, "line 2, column 'share': '5%' has a unit"),
        (changed(3, "age", "1e999"), {}, "line 5, column 'age': 'inf' is not finite"),
        (patients()[0].assign(name=[f"p{n}" for n in range(300)]), {}, "'name' .* ignore-columns"),
        ("site;dose;outcome\na;1.234;no\nb;12;yes\n", {}, "'1.234' may have decimals or thousands"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_doubtful_table_is_refused_by_name(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content, **options)

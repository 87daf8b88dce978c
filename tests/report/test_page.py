import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

from tests.in_process import run_app, run_study_here
from tests.report import by_hand
from unbitrium_flwr.cli import main
from unbitrium_flwr.study import load_rounds, write_report

ODD_NAME = "=<img src=x onerror=alert(1)> $a_b$ & 5%"
STUDY = {
    "title": "<script>alert(1)</script>",
    "seeds": [0, 1, 2],
    "target-accuracy": 0.3,
    "num-server-rounds": 5,
    "mixture": "dirichlet:10",
    "metrics": ["macro-f1"],
    "arms": [
        {},
        {"name": "Same", "strategy": "fedprox", "proximal-mu": 0},
        {"name": ODD_NAME, "strategy": "fedprox"},
        {"name": "Diverging", "lr": 1e4},
        {"name": "Rescued", "lr": 30, "controller": "default"},
    ],
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    run_study_here(STUDY, out)
    write_report(out, quiet=True)
    return out


def test_the_summary_follows_from_the_rounds(out):
    rounds = pd.read_csv(out / "rounds.csv")
    summary = pd.read_csv(out / "summary.csv", index_col="arm")
    final = rounds.groupby(["arm", "seed"])["accuracy"].last()
    assert summary["final-accuracy"].to_dict() == pytest.approx(
        final.groupby("arm").mean().to_dict()
    )
    interval = stats.ttest_rel(final["Diverging"], final["FedAvg"]).confidence_interval(
        1 - 0.05 / 4
    )
    assert summary.loc["Diverging", "difference-high"] == pytest.approx(interval.high)
    fedavg = rounds[rounds["arm"] == "FedAvg"]
    first = fedavg[fedavg["accuracy"] >= 0.3].groupby("seed")["round"].min()
    assert summary.loc["FedAvg", "rounds-to-target"] == np.median(first)
    assert summary.loc["FedAvg", "local-steps"] == pytest.approx(fedavg["local-steps"].sum() / 3)
    assert summary.loc["Same", "verdict"] == "identical"
    assert summary.loc["Diverging", "stopped"] == 3
    assert summary.loc["Rescued", "discarded-rounds"] > 0


def test_the_papers_table_has_the_metrics_that_were_asked_for(out):
    score = load_rounds(out).query("arm == 'FedAvg' and round == 5")["macro-f1"].mean()
    lines = (out / "summary.tex").read_text().splitlines()
    header, row = (next(x for x in lines if x.startswith(arm)) for arm in ("Arm", "FedAvg"))
    cells = dict(zip(header.split(" & "), row.split(" & "), strict=True))
    assert cells[r"Macro F1 (\%)"] == f"{100 * score:.2f}"


def test_names_stay_text_in_spreadsheets_and_latex(out):
    assert "'" + ODD_NAME in set(pd.read_csv(out / "summary.csv")["arm"])
    assert ODD_NAME in set(load_rounds(out)["arm"])
    escaped = r"=\textless{}img src=x onerror=alert(1)\textgreater{} \$a\_b\$ \& 5\% &"
    assert escaped in (out / "summary.tex").read_text()


CLIPPED = """() => [...document.querySelectorAll("td, th, img")].filter(cell => {
    const box = cell.getBoundingClientRect();
    return box.right > innerWidth || cell.scrollWidth > cell.clientWidth + 1;
}).map(cell => cell.outerHTML.slice(0, 80))"""


def test_the_page_works_offline_in_chromium_and_clips_nothing(out, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    alone = shutil.copy(out / "report.html", tmp_path)
    wide = by_hand.deployment(tmp_path / ("Long" * 30), [{f"{'m' * 60}{n}": n for n in range(2)}])
    seeds = by_hand.study(tmp_path / "seeds", {"FedAvg": [[0.1, 0.5]] * 3})
    write_report(wide, seeds, into=tmp_path / "wide", quiet=True)
    requests, trouble = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("console", trouble.append)
        for path in (tmp_path / "wide/report.html", alone):
            page.goto(f"file://{path}")
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            for width in (320, 390, 930, 1200):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate(CLIPPED) == [], width
                assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.inner_text("h1") == STUDY["title"]
        finding = page.inner_text("#finding")
        arms = page.locator("#summary td:first-child").all_inner_texts()
        settings = page.locator("#settings th").all_inner_texts()
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert page.inner_text("body").count("Consider FedProx") == 1
        assert "Consider FedProx" in page.inner_text("#key")
        assert "Worst 10% accuracy (%)" in page.inner_text("#clients")
    assert "did worse than FedAvg: Diverging by" in finding
    assert re.search(rf"{re.escape(ODD_NAME)} is .* but that is not settled", finding)
    assert "Same gave exactly the same models as FedAvg" in finding
    stopped = "Diverging (3 stopped, 3 learned nothing)"
    assert arms == ["FedAvg", "Same", ODD_NAME, stopped, "Rescued"]
    assert "mixture" in settings and not {"partitioner-options", "label-column"} & {*settings}
    assert len(widths) == 5 and all(widths)
    assert len([url for url in requests if not url.startswith("data:")]) == 2
    assert trouble == []


def test_the_command_rebuilds_the_same_files_elsewhere(out, tmp_path, capsys):
    moved = shutil.copytree(out, tmp_path / "moved", ignore=shutil.ignore_patterns("figures"))
    (moved / "report.html").unlink()
    assert main(["report", str(moved)]) == 0
    assert "did worse than FedAvg" in " ".join(capsys.readouterr().out.split())
    figures = [
        f"figures/{name}-1.{kind}" for name in ("score", "clients") for kind in ("pdf", "svg")
    ]
    for name in ["report.html", "rounds.csv", "summary.tex", *figures]:
        assert (moved / name).read_bytes() == (out / name).read_bytes(), name


def test_a_plain_run_has_a_report_finished_or_not(tmp_path):
    with pytest.raises(RuntimeError):
        run_app(tmp_path, nodes=1, fail_after=4)
    assert 1 < len(write_report(tmp_path, quiet=True)) < 11
    assert "1 of 1 runs are unfinished" in (tmp_path / "report.html").read_text()
    store = run_app(tmp_path)
    write_report(tmp_path, quiet=True)
    accuracy = store.rounds()[-1]["accuracy"]
    assert f"reached {accuracy:.1%} accuracy" in (tmp_path / "report.html").read_text()


def test_a_folder_without_results_is_named(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1
    assert "holds no results" in capsys.readouterr().err

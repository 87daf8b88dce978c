"""Choose the figures that the results allow, save them, and hand them to the page."""

import base64
import re
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from unbitrium_flwr.partitioning.plot import plot_clusters
from unbitrium_flwr.report.deployment import metrics_to_draw
from unbitrium_flwr.report.figures import panels
from unbitrium_flwr.report.runs import Results, StoredArm, StoredRun
from unbitrium_flwr.report.summary import ArmSummary
from unbitrium_flwr.report.wording import in_words

MOST_OF_A_KIND = 48
_OUR_FILES = re.compile(
    r"(differences|(score|drift|controller|dry-run|replies|layers|bands|metric|clients|rounds)"
    r"(-\d+)+)\.(svg|pdf)"
)


@dataclass(frozen=True)
class Picture:
    """A figure as the page embeds it."""

    title: str
    source: str


class Gallery:
    """Draws into a folder, where no figure of an earlier report stays behind."""

    def __init__(self, folder: Path, results: Results) -> None:
        self._folder, self._results = folder, results
        names = [arm.name for arm in results.arms]
        self._colours = panels.arm_colours(names, results.manifest.baseline)
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            if _OUR_FILES.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def differences(self, summaries: list[ArmSummary]) -> Picture | None:
        """Draw the differences from the baseline, if there are any."""
        if not any(summary.difference for summary in summaries):
            return None
        baseline = self._results.manifest.baseline
        figure = panels.differences(summaries, baseline, self._colours)
        return self._saved("differences", f"Paired differences from {baseline}", figure)

    def curves(self) -> dict[str, list[Picture]]:
        """Draw the rounds at each point of the sweep."""
        curves = {}
        cells = list(self._results.by_cell().items())[:MOST_OF_A_KIND]
        for number, (label, arms) in enumerate(cells, 1):
            if begun := [arm for arm in arms if any(run.rounds for run in arm.runs)]:
                curves[label] = [
                    self._saved(f"{name}-{number}", figure.axes[0].get_title("left"), figure)
                    for name, figure in self._panels(begun).items()
                    if figure
                ]
        return curves

    def _panels(self, arms: list[StoredArm]) -> dict[str, Figure | None]:
        colours, runs = self._colours, [run for arm in arms for run in arm.runs if run.rounds]
        ours = {
            "drift": panels.drift(arms, colours, self._results.band_edges),
            "controller": panels.decisions(arms, colours),
        }
        if self._results.is_study:
            name = runs[0].score.name
            return {"score": panels.score(arms, colours, name, f"Test {in_words(name)}"), **ours}
        keys = enumerate(metrics_to_draw(runs)[:MOST_OF_A_KIND], 1)
        theirs = {f"metric-{number}": panels.metric(arms, colours, key) for number, key in keys}
        return {
            **ours,
            "dry-run": panels.decisions(arms, colours, dry=True),
            "replies": panels.replies(arms, colours),
            "layers": panels.layers(arms, colours),
            **{f"bands-{number}": panels.bands(arm) for number, arm in enumerate(arms, 1)},
            **theirs,
        }

    def partitions(self) -> list[Picture]:
        """Draw the clients' labels under each of the first seed's partitions."""
        arms = [arm for arm in self._results.arms if not arm.plan.is_reference]
        runs = [(a, r) for a in arms for r in a.runs if r.rounds and r.store.clients_file.exists()]
        distinct: dict[str, tuple[StoredArm, StoredRun]] = {}
        for arm, run in runs:
            if run.plan.seed == runs[0][1].plan.seed:
                distinct.setdefault(run.inputs["fingerprints"]["partition"], (arm, run))
        pictures = []
        for number, (arm, run) in enumerate(list(distinct.values())[:MOST_OF_A_KIND], 1):
            clients, inputs = run.store.clients(), run.inputs
            counts = clients["label-counts"]
            names = inputs["class-names"] if len(inputs["class-names"]) == counts.shape[1] else None
            title = (
                f"{f'{arm.label}, seed' if len(distinct) > 1 else 'Seed'} {run.plan.seed}: "
                f"{len(counts):,} clients hold {counts.sum():,} examples "
                f"from a training split of {inputs['training-rows']:,}."
            )
            if (shift := inputs.get("share-shift")) is not None:
                title += (
                    f" Their label shares are {shift:.1%} from those drawn (mean total variation)."
                )
            figure = plot_clusters(counts, clients.get("components"), names)
            pictures.append(self._saved(f"clients-{number}", title, figure))
        return pictures

    def _saved(self, name: str, title: str, figure: Figure) -> Picture:
        svg = panels.render(figure, "svg")
        (self._folder / f"{name}.svg").write_bytes(svg)
        (self._folder / f"{name}.pdf").write_bytes(panels.render(figure, "pdf"))
        return Picture(title, "data:image/svg+xml;base64," + base64.b64encode(svg).decode())

"""Fit the planned runs to what a results folder already holds."""

from pathlib import Path

from unbitrium_flwr.app.inputs import check_stored_inputs
from unbitrium_flwr.results.manifest import MANIFEST_FILE, Manifest, PlannedRun


def prepare_folder(manifest: Manifest, out: Path) -> None:
    """Store the manifest in `out`, unless that would drop or change a stored run."""
    if (out / MANIFEST_FILE).exists():
        stored = Manifest.read(out)
        wanted = {run.store(out).folder: run for run in manifest.runs}
        for run in stored.runs:
            if (store := run.store(out)).has_results():
                _refuse_change(out, run, wanted.get(store.folder))
        manifest.launches = stored.launches
    elif other := next((p for p in out.glob("[!.]*") if p.stem != MANIFEST_FILE), None):
        raise ValueError(f"{out} holds other files, such as {other.name}; choose a new folder")
    check_stored_inputs(manifest, out)
    manifest.write(out)


def _refuse_change(out: Path, stored: PlannedRun, wanted: PlannedRun | None) -> None:
    remedy = "Only seeds, arms and sweep values can be added; for anything else, use a new folder."
    if wanted is None:
        raise ValueError(f"{out} holds the run '{stored.label}', which this config lacks. {remedy}")
    before, after = stored.settings, wanted.settings
    changes = [f"{k} was {before[k]!r}, now {after[k]!r}" for k in before if before[k] != after[k]]
    if changes:
        raise ValueError(f"{out} holds '{stored.label}', where {'; '.join(changes)}. {remedy}")

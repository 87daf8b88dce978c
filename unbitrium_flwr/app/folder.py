"""Fit the planned runs to what a results folder already holds. Nothing stored is ever deleted."""

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unbitrium_flwr.app.inputs import InputLoader
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.app.user_code import file_fingerprints
from unbitrium_flwr.results import damage
from unbitrium_flwr.results.files import write_json
from unbitrium_flwr.results.manifest import MANIFEST_FILE, ROUNDS_KEY, Manifest, PlannedRun
from unbitrium_flwr.results.tuning import choose, needed_runs

Check = Callable[[RunSettings, Host, InputLoader], None]
DAMAGED_FOLDER = "damaged"
_NO_STATE = "it has no state to go on from"
_REMEDY = "Use a new folder, or give the arm a new name to make it again here."


def prepare_folder(manifest: Manifest, out: Path, check: Check | None = None) -> list[str]:
    """Give each planned run its stored rounds and store the manifest, or refuse and touch nothing.

    `check` sees one run of each arm and sweep point that has work left. Return a sentence for
    each thing that the user should hear of.
    """
    manifest.defaults = RunSettings.parse({}).model_dump()
    host = Host.parse(manifest.host)
    loader, fitting = InputLoader(host), None
    if (out / MANIFEST_FILE).exists():
        stored = Manifest.read(out)
        if stored.kind != "study":
            raise ValueError(f"{out} holds a deployment's results; choose a new folder")
        manifest.launches = stored.launches
        fitting = _Fitting(manifest, stored, out, loader)
    elif other := next((p for p in out.glob("[!.]*") if p.stem != MANIFEST_FILE), None):
        raise ValueError(f"{out} holds other files, such as {other.name}; choose a new folder")

    if check:
        damaged = fitting.damaged if fitting else {}
        needed = needed_runs(manifest, choose(manifest, out, damaged))
        left = [run for run in needed if run.folder_name in damaged or not run.is_done(out)]
        for run in {repr((run.arm, run.cell)): run for run in left}.values():
            check(RunSettings.parse_stored(run.settings), host, loader)

    notes = fitting.apply() if fitting else []
    manifest.data = loader.data_fingerprints
    manifest.write(out)
    return notes


def used_settings(run: PlannedRun) -> dict[str, Any]:
    """Return what decides a run's rounds, whichever release stored it. Their number does not."""
    settings = RunSettings.parse_stored(run.settings)
    left_out = {ROUNDS_KEY, *settings.unused_keys()}
    return {key: value for key, value in settings.model_dump().items() if key not in left_out}


def identity(run: PlannedRun) -> str:
    """Return text that two runs share if they have the same `used_settings`."""
    return json.dumps(used_settings(run), sort_keys=True)


def changes(before: PlannedRun, after: PlannedRun) -> str:
    """Say in which settings two runs differ."""
    old, new = used_settings(before), used_settings(after)
    keys = [key for key in old if key in new and old[key] != new[key]]
    return "; ".join(f"{key} was {old[key]!r}, now {new[key]!r}" for key in keys)


def with_free_folder(run: PlannedRun, taken: set[str]) -> PlannedRun:
    """Return the run with a folder that is not among `taken`, and add it to them."""
    usual = dataclasses.replace(run, folder="").folder_name
    names = itertools.chain([run.folder_name], (f"{usual}-{n}" for n in itertools.count(2)))
    name = next(name for name in names if name not in taken)
    taken.add(name)
    return dataclasses.replace(run, folder="" if name == usual else name)


class _Fitting:
    """A stored run belongs to the planned run with the same settings and inputs, by any name."""

    def __init__(
        self, manifest: Manifest, stored: Manifest, out: Path, loader: InputLoader
    ) -> None:
        self._manifest, self._out, self._loader = manifest, out, loader
        self._planned = {run.place: run for run in stored.runs}
        held = [run for run in (*stored.runs, *stored.shelved) if run.store(out).has_results()]
        self._held = {run.folder_name: run for run in held}
        self.damaged = {
            run.folder_name: found for run in held if (found := damage.in_rounds(run.store(out)))
        }
        self._too_short: list[str] = []
        self._old_fingerprints: list[PlannedRun] = []
        if held:
            self._keep_defaults(manifest.defaults | RunSettings.BEFORE_THE_KEY | stored.defaults)
        self._assign_folders()

    def _keep_defaults(self, defaults: dict[str, Any]) -> None:
        """New seeds and arms get the folder's defaults too, or they would not pair with the old."""
        today = self._manifest.defaults
        changed = {key: value for key, value in defaults.items() if today.get(key, value) != value}

        def kept(run: PlannedRun) -> PlannedRun:
            given = run.given
            if given is None:  # A run config names every key, so go by the values.
                before = self._planned.get(run.place, run).settings
                given = [key for key in changed if before.get(key, changed[key]) != changed[key]]
            old = {
                key: value
                for key, value in changed.items()
                if key not in given and run.settings[key] == today[key]
            }
            return dataclasses.replace(run, settings=run.settings | old)

        self._manifest.runs = list(map(kept, self._manifest.runs))
        self._manifest.defaults = defaults

    def _assign_folders(self) -> None:
        wanted = self._manifest.runs
        found = self._match(wanted)
        taken = set(self._held)
        self._manifest.runs = [
            dataclasses.replace(run, folder=found[run.place].folder_name)
            if run.place in found
            else with_free_folder(run, taken)
            for run in wanted
        ]
        reused = {run.folder_name for run in found.values()}
        self._manifest.shelved = [run for name, run in self._held.items() if name not in reused]

    def apply(self) -> list[str]:
        """Make the only changes to stored runs, and return what to say."""
        for run in self._old_fingerprints:
            store = run.store(self._out)
            write_json(store.inputs_file, store.inputs() | {"fingerprints": self._inputs_of(run)})
        return [*self._set_damaged_aside(), *self._notes()]

    def _match(self, wanted: list[PlannedRun]) -> dict[str, PlannedRun]:
        """Return the stored run for each place that has one."""
        free: dict[str, list[PlannedRun]] = defaultdict(list)
        for run in self._held.values():
            free[identity(run)].append(run)
        found: dict[str, PlannedRun] = {}
        for same_place in (True, False):
            for run in (run for run in wanted if run.place not in found):
                twins = free[identity(run)]
                fitting = [
                    twin
                    for twin in twins
                    if (twin.place == run.place) == same_place and not self._misfit(twin, run)
                ]
                if fitting:
                    found[run.place] = max(fitting, key=self._stored_rounds)
                    twins.remove(found[run.place])
        reused = {run.folder_name for run in found.values()}
        for run in (run for run in wanted if run.place not in found):
            before = self._planned.get(run.place)
            if before and before.folder_name in self._held.keys() - reused:
                self._refuse_unless_longer(before, run)
        return found

    def _stored_rounds(self, run: PlannedRun) -> int:
        return 0 if run.folder_name in self.damaged else len(run.store(self._out).rounds())

    def _misfit(self, stored: PlannedRun, run: PlannedRun) -> str | None:
        """Say why a stored run with the right settings cannot serve as `run`."""
        store, rounds = stored.store(self._out), run.rounds or 0
        if stored.folder_name in self.damaged:
            return None if stored.place == run.place else "it is damaged"
        if what := self._changed_input(stored):
            return f"the {what} changed since"
        outcome = store.outcome()
        reached = outcome.get("rounds") or store.rounds()[-1]["round"]
        if rounds < (stored.rounds or 0) and (rounds < reached + (not store.is_finished())):
            return f"{ROUNDS_KEY} was {stored.rounds}, now {rounds}, and runs cannot be shortened"
        if outcome["status"] == "finished" and reached < rounds and damage.in_checkpoint(store):
            return _NO_STATE
        return None

    def _changed_input(self, run: PlannedRun) -> str | None:
        store, today = run.store(self._out), self._inputs_of(run)
        paths = RunSettings.parse_stored(run.settings).import_paths()
        old_style = file_fingerprints(paths, self._manifest.host["code-dir"])
        what = store.changed_input({**today, **old_style})
        if not what and old_style.keys() & store.inputs()["fingerprints"].keys():
            self._old_fingerprints.append(run)
        return what

    def _inputs_of(self, run: PlannedRun) -> Mapping[str, str]:
        return self._loader.load(RunSettings.parse_stored(run.settings)).fingerprints

    def _refuse_unless_longer(self, before: PlannedRun, run: PlannedRun) -> None:
        reason = changes(before, run) or self._misfit(before, run)
        if reason == _NO_STATE:
            self._too_short.append(run.label)
        else:
            raise ValueError(f"{self._out} holds '{before.label}', but {reason}. {_REMEDY}")

    def _set_damaged_aside(self) -> list[str]:
        notes = []
        for run in self._manifest.runs:
            store = run.store(self._out)
            found = self.damaged.get(run.folder_name)
            check = damage.in_model if store.is_finished() else damage.in_checkpoint
            if found := found or check(store):
                aside = self._out / DAMAGED_FOLDER
                aside.mkdir(exist_ok=True)
                name = with_free_folder(run, {path.name for path in aside.iterdir()}).folder_name
                store.folder.rename(aside / name)
                notes.append(f"[{run.label}] {found}, so it is made again. See {aside / name}")
        return notes

    def _notes(self) -> list[str]:
        notes = []
        if count := len(self._too_short):
            notes.append(f"Stored without the state to go on, and made again: {count} of the runs.")
        planned = {run.folder_name for run in self._planned.values()}
        dropped = [run for run in self._manifest.shelved if run.folder_name in planned]
        if (count := len(dropped) - len(self._too_short)) > 0:
            notes.append(
                f"Not in this config, and kept in {self._out}: {count} of the stored runs."
            )
        return notes

"""Multiply a study's arms, sweep and grids into the checked settings of its runs."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unbitrium_flwr.app.checks import option_names
from unbitrium_flwr.app.clients import flower_partitioner
from unbitrium_flwr.app.settings import DEFAULT_CLIENTS, FLOWER_PARTITIONERS, Host, RunSettings
from unbitrium_flwr.app.user_code import check_name, imported_afresh
from unbitrium_flwr.results.manifest import PlannedRun
from unbitrium_flwr.study.arms import MAX_RUNS, OPTION, Arm, as_columns, nested, points

REFERENCE_NAMES = {"centralized": "Centralized", "iid": "IID"}
# Validation scores cannot be compared across these, since they decide what is scored.
_NOT_TUNABLE = {
    *("dataset", "label-column", "client-column", "split-column", "ignore-columns", "task"),
    *("validation", "metrics", "eval-every", "reference", "num-clients", "min-client-size"),
    *("partitioner", "partitioner-options", "mixture", "client-sizes", "use-all-rows"),
    *("follow-frequencies", "with-replacement"),
}


@dataclass(frozen=True)
class Variant:
    """An arm at one point of the sweep and of its grid: a run, but for the seed."""

    arm: str
    cell: dict[str, Any]
    tuned: dict[str, Any]
    settings: RunSettings
    given: list[str]

    def runs(self, seeds: list[int]) -> list[PlannedRun]:
        """Return a run for each seed."""
        cell, tuned = as_columns(self.cell), as_columns(self.tuned)
        settings, unused = self.settings.model_dump(), list(self.settings.unused_keys())
        return [
            PlannedRun(self.arm, settings | {"seed": seed}, cell, tuned, self.given, unused)
            for seed in seeds
        ]


@dataclass
class Planner:
    """Settings count in this order: an arm's own, then tuned, swept and shared ones."""

    shared: dict[str, Any]
    sweep: dict[str, list[Any]]
    grid: dict[str, list[Any]]
    arms: list[Arm]
    folder: Path
    host: Host
    _used: set[str] = field(default_factory=set)
    _needs: dict[str, str] = field(default_factory=dict)
    _options: dict[tuple[str, str], set[str] | None] = field(default_factory=dict)

    def variants(self, seeds: int) -> list[Variant]:
        """Return every arm at every point, or raise for the first mistake."""
        self._check_keys()
        sizes = [math.prod(map(len, (self._grid_of(a) | self.sweep).values())) for a in self.arms]
        if (count := sum(sizes) * seeds) > MAX_RUNS:
            raise ValueError(f"the study has {count:,} runs; the limit is {MAX_RUNS:,}")
        variants = []
        for cell in points(self.sweep):
            for arm in self.arms:
                variants += _distinct([self._at(arm, cell, p) for p in points(self._grid_of(arm))])
        for key in sorted((self.shared | self.sweep | self.grid).keys() - self._used):
            reason = f"it needs {self._needs[key]}" if key in self._needs else None
            raise ValueError(
                f"{key} has no effect on any arm: {reason or 'every arm sets its own'}"
            )
        return variants

    def _check_keys(self) -> None:
        tuned = {key for grid in (self.grid, *(arm.grid for arm in self.arms)) for key in grid}
        in_arms = {key for arm in self.arms for key in arm.settings}
        if "seed" in {*self.sweep, *tuned, *in_arms}:
            raise ValueError("list the seeds as `seeds = [0, 1, 2]`, so that all arms share them")
        for key in sorted(tuned & _NOT_TUNABLE):
            raise ValueError(
                f"{key} cannot be tuned, since it changes what is scored; put it under [sweep]"
            )
        for key in self.sweep:
            if key in tuned | in_arms:
                other = "tuned" if key in tuned else "set in an arm"
                raise ValueError(f"{key} is both swept and {other}; keep one")

    def _grid_of(self, arm: Arm) -> dict[str, list[Any]]:
        return {
            key: values for key, values in self.grid.items() if key not in arm.settings
        } | arm.grid

    def _at(self, arm: Arm, cell: dict[str, Any], point: dict[str, Any]) -> Variant:
        own = arm.settings | {key: point[key] for key in arm.grid}
        inherited = {k: v for k, v in (self.shared | cell | point).items() if k not in own}
        try:
            needs = self._without_effect(inherited, own)
            given = {key: value for key, value in inherited.items() if key not in needs} | own
            settings = self._checked(RunSettings.parse(nested(given)))
        except ValueError as error:
            if any(key in str(error) or key.startswith("options") for key in own):
                raise ValueError(f"in arm {arm.name!r}: {error}") from error
            raise
        self._needs |= needs
        defaults = RunSettings.parse({}).model_dump()
        self._used |= {k for k, v in inherited.items() if k not in needs or v == defaults.get(k)}
        tuned = {key: value for key, value in point.items() if key in given}
        if tuned and not settings.validation:
            raise ValueError(
                "tuning chooses by validation score, never by test score, so it needs rows to be "
                "held out: add `validation = 0.1` at the top"
            )
        return Variant(arm.name, cell, tuned, settings, list(nested(given)))

    def _without_effect(self, inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
        """Return the inherited keys that mean nothing to an arm, each with what it needs."""
        settings = RunSettings.parse(nested(inherited | own), ["name", "tune"])
        needs = settings.unused_keys()
        for key in (key for key in inherited if key.startswith(OPTION)):
            taken = self._options_of(settings)
            if taken is not None and key.removeprefix(OPTION).replace("_", "-") not in taken:
                needs[key] = "an algorithm with that option"
        return {key: need for key, need in needs.items() if key in inherited}

    def _options_of(self, settings: RunSettings) -> set[str] | None:
        if (algorithm := (settings.strategy, settings.client)) not in self._options:
            with imported_afresh(settings.import_paths().values(), self.host.code_dir):
                self._options[algorithm] = option_names(settings, self.host.code_dir)
        return self._options[algorithm]

    def _checked(self, settings: RunSettings) -> RunSettings:
        settings.refuse_idle_keys()
        settings = settings.with_clients(DEFAULT_CLIENTS).with_mixture_read(self.folder)
        if settings.split in FLOWER_PARTITIONERS:
            flower_partitioner(settings)
        for path in settings.import_paths().values():
            check_name(path, self.host.code_dir)
        return settings


def references(kinds: list[str], baseline: list[Variant]) -> list[Variant]:
    """Return plain FedAvg on the baseline's rows without their skew, tuned as the baseline is."""
    variants = []
    for kind in kinds:
        for variant in baseline:
            settings = variant.settings.as_reference(kind)
            before, after = variant.settings.model_dump(), settings.model_dump()
            lost = {*settings.unused_keys(), *(key for key in after if after[key] != before[key])}
            tuned = {k: v for k, v in variant.tuned.items() if k in after and k not in lost}
            variants.append(
                replace(variant, arm=REFERENCE_NAMES[kind], tuned=tuned, settings=settings)
            )
    return _distinct(variants)


def _distinct(variants: list[Variant]) -> list[Variant]:
    """Grid points that differ only in keys without effect are one."""
    found: dict[str, Variant] = {}
    for variant in variants:
        found.setdefault(repr((variant.arm, variant.cell, variant.settings)), variant)
    return list(found.values())

"""Check what a run has stored. Each check returns what is wrong, or None."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import cast

from unbitrium_flwr.results import files
from unbitrium_flwr.results.store import RunStore


def _finding_of(check: Callable[[RunStore], None]) -> Callable[[RunStore], str | None]:
    @functools.wraps(check)
    def finding(store: RunStore) -> str | None:
        try:
            if store.has_results():
                check(store)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (KeyError, TypeError) as error:
            return f"a file is damaged: {error!r}"
        except ValueError as error:
            return str(error).removeprefix(str(store.folder))[:200].lstrip("/\\")
        return None

    return finding


@_finding_of
def in_rounds(store: RunStore) -> None:
    """Check all that a report reads."""
    outcome = store.outcome()  # First, so that a run that ends meanwhile has all its rounds.
    rounds = store.rounds()
    numbers = [row["round"] for row in rounds]
    if outcome["status"] != "unfinished" and max(numbers, default=0) < outcome["rounds"]:
        raise ValueError(f"rounds.jsonl is cut short: the run had {outcome['rounds']} rounds")
    first = min([*numbers, 1])
    if numbers != list(range(first, first + len(numbers))):
        raise ValueError("rounds.jsonl is damaged: rounds are missing or out of order")
    inputs = store.inputs()
    inputs["fingerprints"]
    if "training-rows" in inputs:  # A deployment knows nothing of its clients.
        files.read_tensors(store.clients_file)
    if "crc32" in outcome:
        _compare(store, store.checksums(outcome), outcome["crc32"])


@_finding_of
def in_model(store: RunStore) -> None:
    """Check the final model of a run that has ended."""
    outcome = store.outcome()
    if "crc32" in outcome:
        _compare(store, {"model": files.file_checksum(store.model_file)}, outcome["crc32"])
    elif store.is_finished():
        files.read_tensors(store.model_file)


def _compare(store: RunStore, found: dict[str, int], stored: dict[str, int]) -> None:
    for stem in (stem for stem in stored if found.get(stem, stored[stem]) != stored[stem]):
        name = min(store.folder.glob(f"{stem}.*")).name
        raise ValueError(f"{name} is damaged: it differs from what the run wrote")


@_finding_of
def in_checkpoint(store: RunStore) -> None:
    """Check that a study's run can go on from where it is."""
    records = files.read_records(store.checkpoint_file)
    progress = json.loads(cast(str, records["progress"]["json"]))
    if store.rounds()[-1]["round"] < progress["round"]:
        raise ValueError(f"rounds.jsonl is cut short: the run had {progress['round']} rounds")
    for client, server_round in progress.get("client-states", []):
        store.read_state(client, server_round)

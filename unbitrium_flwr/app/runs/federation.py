"""Who trains on which rows, once validation rows are held out and a reference is arranged."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.app.clients import Clients
from unbitrium_flwr.app.job import Stream, random_stream
from unbitrium_flwr.app.settings import RunSettings

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Federation:
    """Each client's training rows, and the validation rows of all."""

    settings: RunSettings
    rows: list[Rows]
    validation: Rows

    @classmethod
    def of(cls, clients: Clients, settings: RunSettings) -> Federation:
        """Arrange a partition. Arms and references of one seed hold out the same rows."""
        rows, validation = clients.rows, np.zeros(0, np.int64)
        if settings.validation:
            rows, validation = _hold_out(rows, settings)
        if settings.reference == "centralized":
            rows = [np.concatenate(rows)]
        elif settings.reference == "iid":
            pooled = random_stream(settings.seed, Stream.POOLING).permutation(np.concatenate(rows))
            rows = np.split(pooled, np.cumsum([len(own) for own in rows])[:-1])
        return cls(settings, rows, validation)

    @property
    def cohort_size(self) -> int:
        """The number of clients drawn each round."""
        return max(1, round(self.settings.fraction_train * len(self.rows)))

    @property
    def epochs(self) -> int:
        """The passes that a client makes over its `rows_in` a round."""
        epochs = self.settings.local_epochs
        return min(epochs, 1) if self.settings.reference == "centralized" else epochs

    def rows_in(self, server_round: int, client: int) -> Rows:
        """Return a client's rows.

        Centralised training goes on through whole epochs, as far in a round as a cohort would.
        """
        settings, rows = self.settings, self.rows[client]
        if settings.reference != "centralized":
            return rows
        count = max(1, round(len(rows) * settings.fraction_train * settings.local_epochs))
        first, start = divmod((server_round - 1) * count, len(rows))
        epochs = range(first, first + (start + count - 1) // len(rows) + 1)
        orders = [random_stream(settings.seed, Stream.POOLING, e).permutation(rows) for e in epochs]
        return np.concatenate(orders)[start : start + count]


def _hold_out(rows: list[Rows], settings: RunSettings) -> tuple[list[Rows], Rows]:
    rng = random_stream(settings.seed, Stream.VALIDATION)
    pooled = np.concatenate(rows)
    owners = np.repeat(np.arange(len(rows)), [len(own) for own in rows])
    # A row that several clients drew is decided once, and then none of them trains on it.
    distinct, first = np.unique(pooled, return_index=True)
    sizes = np.bincount(owners[first], minlength=len(rows))
    # Rounding at random lets clients of a few rows give their share too.
    counts = np.minimum(
        (settings.validation * sizes + rng.random(len(rows))).astype(int), sizes - 1
    )
    order = np.lexsort((rng.random(len(distinct)), owners[first]))
    ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    held = np.sort(distinct[order][ranks < np.repeat(counts, sizes)])
    stays = ~np.isin(pooled, held)
    left = np.bincount(owners[stays], minlength=len(rows))
    if not len(held) or not left.all():
        lack = "a client without training rows" if len(held) else "no validation rows"
        raise ValueError(f"validation = {settings.validation} leaves {lack}: clients are too small")
    return np.split(pooled[stays], left.cumsum()[:-1]), held

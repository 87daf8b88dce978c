"""MoDM on plain labels, with NumPy alone."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbitrium_flwr.partitioning.allocation.diagnostics import Diagnostics
from unbitrium_flwr.partitioning.allocation.draws import Assignment
from unbitrium_flwr.partitioning.allocation.max_flow import Ints
from unbitrium_flwr.partitioning.allocation.partition import (
    Partition,
)
from unbitrium_flwr.partitioning.allocation.request import Request
from unbitrium_flwr.partitioning.allocation.sizes import (
    LogNormalSizes,
)
from unbitrium_flwr.partitioning.allocation.storage import (
    SavedPartition,
    read_partition,
    write_partition,
)
from unbitrium_flwr.partitioning.checks import whole_number
from unbitrium_flwr.partitioning.labels import Labels, encode_labels
from unbitrium_flwr.partitioning.mixture import Mixture
from unbitrium_flwr.partitioning.privacy import randomized_response

if TYPE_CHECKING:
    from unbitrium_flwr.partitioning.fitting import Fit


class MoDMSampler:
    """Split labelled rows among clients that cluster into components.

    Each client joins a component, draws its label shares from that component's Dirichlet,
    and gets rows in those shares.

    Parameters
    ----------
    num_components : int
        The number of components.
    mixture_weights : sequence of float
        Each component's share of the clients. They add up to 1.
    component_alphas : sequence
        For each component: one alpha per class, one number for all classes, or a mapping from
        class name to alpha, in which "*" stands for the rest (0 by default).
    num_clients : int
        The number of clients.
    seed : int
        The same seed gives the same partition.
    sizes : "equal", "lognormal", LogNormalSizes, int, or one int per client
        Numbers are met exactly. Otherwise clients are as large as the class supplies allow.
    min_size : int
        No client has fewer rows.
    use_all_rows : bool or "auto"
        Place every row. The shares give way. "auto" places every row that the alphas allow,
        unless `sizes` or `replace` settle how many rows there are.
    replace : bool
        Sample rows with replacement, so that no class runs out.
    assignment : "systematic", "independent" or "ordered"
        Component sizes within one of their expectation, with clients shuffled; independent
        draws; or the same sizes with clients in order of component.
    multinomial : bool
        Draw each client's counts from its shares, in place of rounding them.
    rare_below : float
        A class with less than this fraction of the average class's rows does not limit the
        clients' sizes: its share gives way. With 0 every class limits them.
    drop_unlabelled : bool
        Leave out rows without a label. By default they are an error.
    partition_by : str
        The label column, when `MoDM` is given a data set.

    Attributes
    ----------
    assignments : ndarray
        Each client's component.
    mixture : Mixture
        The weights and alphas.
    fit_report : Fit or None
        The evidence behind a mixture that `fit` estimated.

    Examples
    --------
    >>> modm = MoDMSampler(2, [0.5, 0.5], [[1, 0], [0, 1]], num_clients=4, assignment="ordered")
    >>> [len(rows) for rows in modm.partition(["cat"] * 6 + ["dog"] * 8)]
    [3, 3, 3, 3]
    >>> modm.counts.tolist(), modm.diagnostics.unused_rows
    ([[3, 0], [3, 0], [0, 3], [0, 3]], 2)
    """

    def __init__(
        self,
        num_components: int,
        mixture_weights: ArrayLike,
        component_alphas: Sequence[ArrayLike | Mapping[Any, float]] | NDArray[np.floating],
        num_clients: int,
        seed: int = 42,
        *,
        sizes: str | int | Sequence[int] | Ints | LogNormalSizes = "equal",
        min_size: int = 1,
        use_all_rows: bool | Literal["auto"] = False,
        replace: bool = False,
        assignment: Assignment = "systematic",
        multinomial: bool = False,
        rare_below: float = 0.2,
        drop_unlabelled: bool = False,
        partition_by: str = "label",
    ) -> None:
        super().__init__()
        self.mixture = Mixture.of(mixture_weights, component_alphas)
        self.num_components = whole_number("num_components", num_components, 1)
        if num_components != len(self.mixture.weights):
            raise ValueError(
                f"num_components is {num_components}, but there are "
                f"{len(self.mixture.weights)} mixture weights."
            )
        self._request = Request.of(
            self.mixture.weights,
            num_clients,
            seed,
            sizes=sizes,
            min_size=min_size,
            use_all_rows=use_all_rows,
            replace=replace,
            assignment=assignment,
            multinomial=multinomial,
            rare_below=rare_below,
        )
        self.num_clients, self.seed = int(num_clients), int(seed)
        self.assignments = self._request.assignments
        self.partition_by = partition_by
        self.fit_report: Fit | None = None
        self._drop_unlabelled = bool(drop_unlabelled)
        self._source: MoDMSampler | SavedPartition | None = None
        self._latest: Partition | None = None

    @classmethod
    def from_mixture(
        cls,
        mixture: Mixture,
        num_clients: int,
        seed: int = 42,
        *,
        follow_frequencies: bool = True,
        **options: Any,
    ) -> Self:
        """Build from a preset or a parsed mixture, with the constructor's options.

        `sizes="fitted"` takes a fitted mixture's sizes, and its multinomial counts. Presets and
        "dirichlet:ALPHA" follow the class frequencies of the labels that they are given; without
        `follow_frequencies` they want all classes equally.
        """
        if not follow_frequencies:
            mixture = dataclasses.replace(mixture, recipe=None)
        if isinstance(options.get("sizes"), str) and options["sizes"] == "fitted":
            if mixture.sizes is None:
                raise ValueError("sizes='fitted' needs a mixture that `unbitrium-flwr fit` wrote.")
            options = {"multinomial": True, **options, "sizes": mixture.sizes}
        weights = mixture.weights
        sampler = cls(len(weights), weights, mixture.alphas, num_clients, seed, **options)
        sampler.mixture = mixture
        return sampler

    @classmethod
    def fit(
        cls,
        label_counts: ArrayLike,
        num_components: int | None = None,
        *,
        num_clients: int | None = None,
        seed: int = 42,
        **options: Any,
    ) -> Self:
        """Estimate the mixture, and the sizes, of real clients.

        Parameters
        ----------
        label_counts : array or DataFrame
            Clients x classes: how many rows of each class each client has.
        num_components : int, optional
            By default the data chooses.
        num_clients : int, optional
            How many clients to simulate. By default as many as were given.
        seed, **options
            As for the constructor. Sizes default to the fitted ones and counts are multinomial,
            as in the fitted model.

        Returns
        -------
        A partitioner. Its `fit_report` holds the evidence, and any doubts are logged.
        """
        from unbitrium_flwr.partitioning.fitting import fit_mixture

        report = fit_mixture(label_counts, num_components)
        report.log_doubts()
        clients = report.num_clients if num_clients is None else num_clients
        options = {"sizes": "fitted", "multinomial": True, **options}
        sampler = cls.from_mixture(report.mixture, clients, seed, **options)
        sampler.fit_report = report
        return sampler

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved partition. It accepts only the labels that it was made from."""
        saved = read_partition(Path(path))
        mixture = Mixture.from_json(saved.header["mixture"])
        sampler = cls.from_mixture(mixture, **saved.header["options"])
        sampler.assignments = saved.arrays["assignments"]
        sampler._source = saved
        return sampler

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the latest partition, with a fingerprint of its labels, as an .npz archive."""
        options = dataclasses.asdict(self._request.rules) | {
            "num_clients": self.num_clients,
            "drop_unlabelled": self._drop_unlabelled,
            "partition_by": self.partition_by,
        }
        mixture = self.mixture.for_supply(self._result().labels.supply)
        settings = {"mixture": mixture.to_json(), "options": options}
        write_partition(Path(path), self._result(), self.assignments, settings)

    def partition(self, labels: ArrayLike, class_names: Sequence[str] | None = None) -> list[Ints]:
        """Return each client's row numbers, in random order.

        Parameters
        ----------
        labels : array-like
            One integer or string for each row. Classes are in sorted order.
        class_names : sequence of str, optional
            All the classes, in order. Labels are then these names, or positions among them.
        """
        self._latest = self._share_out(encode_labels(labels, class_names))
        return [self._latest.rows_of(client) for client in range(self.num_clients)]

    def matched(self) -> Self:
        """Return a partitioner for a test split, which gives clients their training shares."""
        twin = copy.copy(self)
        twin._source, twin._latest = self, None
        return twin

    def hold_out(self, client: int, fraction: float = 0.2) -> tuple[Ints, Ints]:
        """Split a client's rows into training and validation rows with the same label shares."""
        return self._result().hold_out(client, fraction, self.seed)

    def private_assignments(self, epsilon: float) -> Ints:
        """Release the assignments with epsilon-differential privacy for each client.

        This is randomized response, with fresh noise from the operating system. Every call
        spends `epsilon` again. Keep the seed secret: it gives away the true assignments.
        """
        return randomized_response(self.assignments, self.num_components, epsilon)

    @property
    def mixture_weights(self) -> NDArray[np.float64]:
        """Each component's share of the clients."""
        return self.mixture.weights

    @property
    def component_alphas(self) -> NDArray[np.float64]:
        """Components x classes concentrations; `mixture.class_names` names any named columns."""
        return self.mixture.alphas

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes of the latest partition, in the order of the columns of `counts`."""
        return self._result().labels.names

    @property
    def counts(self) -> Ints:
        """Clients x classes: the rows that clients hold in the latest partition."""
        return self._result().counts.astype(np.int64)

    @property
    def drawn_shares(self) -> NDArray[np.float64]:
        """Clients x classes: the shares that the model drew for the latest partition."""
        return self._result().drawn_shares.astype(np.float64)

    @property
    def diagnostics(self) -> Diagnostics:
        """The measures of the latest partition."""
        return self._result().diagnose(self.assignments, self.num_components)

    def _result(self) -> Partition:
        if self._latest is None:
            raise ValueError(
                "Nothing is partitioned yet. Call partition(labels) first. With a "
                "FederatedDataset, load a training partition or read its `partitioners` first."
            )
        return self._latest

    def _share_out(self, labels: Labels) -> Partition:
        if labels.unlabelled and not self._drop_unlabelled:
            raise ValueError(
                f"{labels.unlabelled:,} of {len(labels.codes):,} rows have no label (the first "
                f"is row {labels.codes.argmax()}). Label them, or pass drop_unlabelled=True."
            )
        if not labels.supply.any():
            raise ValueError("No row has a label.")
        if isinstance(self._source, SavedPartition):
            return self._source.attach(labels)
        request = dataclasses.replace(self._request, assignments=self.assignments)
        if self._source is not None:
            return request.like(self._source._result(), self.mixture, labels)
        return request.draw(self.mixture, labels)

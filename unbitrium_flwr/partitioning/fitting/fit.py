"""Estimate a mixture from real clients' label histograms, and say how far to trust it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbitrium_flwr._extras import needs_simulation_extra
from unbitrium_flwr.partitioning.allocation.sizes import MAX_ROWS, LogNormalSizes
from unbitrium_flwr.partitioning.checks import listing, non_negative, whole_number
from unbitrium_flwr.partitioning.fitting.component_count import MOST_COMPONENTS, best_size, search
from unbitrium_flwr.partitioning.fitting.likelihood import Estimate, Likelihood
from unbitrium_flwr.partitioning.mixture import Mixture

with needs_simulation_extra("Fitting a mixture"):
    from threadpoolctl import threadpool_limits

MAX_CLASSES = 100_000
_FEWEST_CLIENTS = 10
_LARGEST_ERROR = 0.35  # two standard errors of a log concentration: a factor of 2
_LEAST_CERTAINTY = 0.6

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted mixture and the evidence for it. `print` shows a summary.

    Attributes
    ----------
    mixture : Mixture
        Weights, alphas and sizes, with the largest component first.
    assignments : ndarray
        Each real client's likeliest component; -1 for a client without rows.
    bic : dict
        For each number of components tried, how far its BIC is above the best one's.
    doubts : tuple of str
        What the data cannot support. Empty for a sound fit.
    """

    mixture: Mixture
    assignments: NDArray[np.int64]
    bic: dict[int, float]
    doubts: tuple[str, ...]

    @property
    def num_clients(self) -> int:
        """The number of clients that have rows."""
        return int((self.assignments >= 0).sum())

    def log_doubts(self) -> None:
        """Log each doubt as a warning."""
        for doubt in self.doubts:
            _LOG.warning("%s", doubt)

    def __str__(self) -> str:
        weights, alphas = self.mixture.weights, self.mixture.alphas
        names = self.mixture.class_names or range(alphas.shape[1])
        medians = (self.mixture.sizes or LogNormalSizes()).per_component(len(weights))[1]
        empty = len(self.assignments) - self.num_clients
        lines = [
            f"Clients: {self.num_clients:,}" + (f" ({empty:,} more have no rows)" if empty else ""),
            f"Classes: {len(names):,} ({listing(names)})",
            "Component  Weight  Median rows  Sum of alphas  Main classes",
        ]
        for number, row in enumerate(alphas):
            top = np.argsort(-row, kind="stable")[:3]
            main = ", ".join(f"{names[c]} {row[c] / row.sum():.0%}" for c in top)
            lines.append(
                f"{number:>9}  {weights[number]:>6.3f}  {medians[number]:>11,.0f}  "
                f"{row.sum():>13.3g}  {main}"
            )
        return "\n".join([*lines, *(f"Warning: {doubt}" for doubt in self.doubts)])


def fit_mixture(
    label_counts: ArrayLike,
    num_components: int | None = None,
    class_names: Sequence[str] | None = None,
) -> Fit:
    """Fit a mixture of Dirichlet-multinomials to a clients x classes table of counts.

    The estimate is the peak of a posterior, and BIC chooses the number of components unless it
    is given. A DataFrame's columns name the classes. The same counts give the same fit.
    """
    counts = _checked(label_counts)
    if class_names is None and hasattr(label_counts, "columns"):
        class_names = [str(name) for name in label_counts.columns]
    clients, classes = counts.any(axis=1), counts.any(axis=0)
    if clients.sum() < 2 or classes.sum() < 2:
        raise ValueError(
            "A fit needs at least 2 clients and 2 classes with rows, but there are "
            f"{clients.sum()} and {classes.sum()}. Rows are clients and columns are classes."
        )
    most = min(MOST_COMPONENTS, int(clients.sum()))
    if num_components is not None and whole_number("num_components", num_components, 1) > most:
        raise ValueError(
            f"Cannot fit {num_components} components to {clients.sum():,} clients; "
            f"the limit is {most}."
        )
    data = Likelihood(counts[np.ix_(clients, classes)])
    # L-BFGS works on tiny matrices, where BLAS threads only wait, and for long on a busy machine.
    with threadpool_limits(1, "blas"):
        found, scores = search(data, num_components)
    order = np.argsort(-found.weights, kind="stable")
    membership = found.membership[order]
    alphas = np.zeros((len(order), counts.shape[1]))
    alphas[:, classes] = np.exp(found.log_alphas[order])
    assignments = np.full(len(counts), -1)
    assignments[clients] = membership.argmax(axis=0)
    members = membership.sum(axis=1) + 1e-9
    sizes = _fit_sizes(data.counts.sum(axis=1), membership)
    doubts = _size_doubts(scores, num_components) + _component_doubts(data, found, order)
    return Fit(
        Mixture.of(members / members.sum(), alphas, class_names, sizes),
        assignments,
        {size: score - min(scores.values()) for size, score in scores.items()},
        tuple(doubts),
    )


def _checked(label_counts: ArrayLike) -> NDArray[np.int64]:
    counts = non_negative("Label counts", label_counts)
    if counts.ndim != 2:
        raise ValueError(f"Label counts must be a clients x classes table, not {counts.shape}.")
    if counts.shape[1] > MAX_CLASSES:
        raise ValueError(f"There are {counts.shape[1]:,} classes; the limit is {MAX_CLASSES:,}.")
    if counts.max(initial=0) > MAX_ROWS:
        raise ValueError(f"A label count is {counts.max():g}; the limit is {MAX_ROWS:,}.")
    whole = counts.astype(np.int64)
    if (whole != counts).any():
        raise ValueError(
            f"Label counts must be whole numbers, but one is {counts[whole != counts][0]:g}. "
            "Multiply shares by each client's size: the fit needs the sizes."
        )
    return whole


def _fit_sizes(sizes: NDArray[np.int64], membership: NDArray[np.float64]) -> LogNormalSizes:
    """Fit a log-normal to the sizes of each component's clients."""
    logs, weight = np.log(sizes), membership + 1e-12
    weight /= weight.sum(axis=1, keepdims=True)
    mean = weight @ logs
    sigma = np.sqrt((weight * np.square(logs - mean[:, None])).sum(axis=1))
    return LogNormalSizes(sigma.round(3).tolist(), np.exp(mean).round(1).tolist())


def _size_doubts(scores: dict[int, float], asked: int | None) -> list[str]:
    best = best_size(scores)
    if asked and best < asked:
        return [
            f"The data supports {best} of the {asked} components asked for. The others rest "
            "mostly on the prior; ask for fewer, or add clients."
        ]
    if not asked and best == MOST_COMPONENTS:
        return [f"The search stopped at its limit of {best} components; there may be more."]
    return []


def _component_doubts(data: Likelihood, found: Estimate, order: NDArray[np.intp]) -> list[str]:
    membership = found.membership[order]
    members = membership.sum(axis=1)
    few = members < _FEWEST_CLIENTS - 0.5
    vague = ~few & (data.concentration_error(found)[order] > _LARGEST_ERROR)
    blurred = ~few & (np.square(membership).sum(axis=1) < _LEAST_CERTAINTY * members)
    findings = {
        f"fewer than {_FEWEST_CLIENTS} clients, too few to estimate alphas.": few,
        "the sum of the alphas may be off by a factor of 2 or more. The clients are too few, "
        "too small, all alike, or each of one class.": vague,
        "its clients are hard to tell from other components', so its weight and alphas are "
        "uncertain.": blurred,
    }
    return [
        f"Component {listing(np.flatnonzero(which))}: {text}"
        for text, which in findings.items()
        if which.any()
    ]

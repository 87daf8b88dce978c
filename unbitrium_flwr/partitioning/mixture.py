"""A mixture's weights and concentrations, and how they meet a data set's classes."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.allocation.sizes import LogNormalSizes
from unbitrium_flwr.partitioning.checks import listing, non_negative, suggestion

MIXTURE_VERSION = 1
OTHER_CLASSES = "*"
ALPHA_RANGE = (1e-12, 1e12)
_KEYS = ("version", "weights", "alphas", "class_names", "sizes")

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture of Dirichlet distributions over label shares. Build one with `Mixture.of`.

    Attributes
    ----------
    weights : ndarray
        Each component's share of the clients.
    alphas : ndarray
        Components x classes concentrations. A zero bars a class from a component.
    class_names : tuple of str or None
        What the columns of `alphas` stand for; "*" is every class not named.
    sizes : LogNormalSizes or None
        The sizes of the real clients, in a fitted mixture.
    recipe : callable or None
        Makes a preset anew for classes of other frequencies. `alphas` are those for equal ones.
    """

    weights: NDArray[np.float64]
    alphas: NDArray[np.float64]
    class_names: tuple[str, ...] | None = None
    sizes: LogNormalSizes | None = None
    recipe: Callable[[NDArray[np.float64]], Mixture] | None = None

    @classmethod
    def of(
        cls,
        weights: Any,
        alphas: Any,
        class_names: Sequence[str] | None = None,
        sizes: LogNormalSizes | None = None,
    ) -> Self:
        """Check weights and alphas, given as `MoDMSampler` takes them."""
        weights = non_negative("Mixture weights", weights)
        if weights.ndim != 1 or abs(weights.sum() - 1) > 1e-6:
            raise ValueError(
                "Mixture weights must be a list that adds up to 1, but "
                f"{listing(weights.ravel())} add up to {weights.sum():g}. Divide them by their sum."
            )
        if not isinstance(alphas, list | tuple | np.ndarray) or len(alphas) != len(weights):
            raise ValueError(
                f"Alphas must be a list with one entry for each of the {len(weights)} mixture "
                "weights, such as [[1, 1, 5], [5, 1, 1]] for two components and three classes."
            )
        table, names = _alpha_table(alphas)
        if class_names is not None:
            if names or not len(set(class_names)) == len(class_names) == table.shape[1]:
                raise ValueError("class_names must give each column of the alphas its own name.")
            names = tuple(map(str, class_names))
        if sizes is not None:
            sizes.per_component(len(weights))
        return cls(weights / math.fsum(weights), table, names, sizes)

    def for_classes(self, names: Sequence[str]) -> Self:
        """Return this mixture with one column of alphas for each class, in the given order."""
        if self.class_names is None:
            if self.alphas.shape[1] != len(names):
                raise ValueError(
                    f"Each component has {self.alphas.shape[1]} alphas, but the data has "
                    f"{len(names)} classes ({listing(names)}). Give one alpha for each class, "
                    "or give alphas by class name."
                )
            return self
        alphas = np.zeros((len(self.weights), len(names)))
        named = len(self.class_names)
        if self.class_names[-1] == OTHER_CLASSES:
            named -= 1
            alphas[:] = self.alphas[:, named:]
        alphas[:, _find_classes(self.class_names, names)] = self.alphas[:, :named]
        return replace(self, alphas=alphas, class_names=None)

    def for_supply(self, supply: NDArray[np.int64]) -> Mixture:
        """Return a preset for classes with these numbers of rows; any other mixture as it is."""
        if self.recipe is None:
            return self
        return self.recipe(supply * np.count_nonzero(supply) / supply.sum())

    def to_json(self) -> str:
        """Return the text of a mixture file."""
        sizes = self.sizes and {k: np.array(v).tolist() for k, v in asdict(self.sizes).items()}
        values = (MIXTURE_VERSION, self.weights.tolist(), self.alphas.tolist())
        content = dict(zip(_KEYS, (*values, self.class_names, sizes), strict=True))
        lines = [f'  "{key}": {json.dumps(value)}' for key, value in content.items() if value]
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read the text of a mixture file."""
        example = '{"weights": [0.5, 0.5], "alphas": [[5, 1, 1], [1, 1, 5]]}'
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"The mixture is not valid JSON ({error}). It should look like {example}."
            ) from error
        if not isinstance(content, dict):
            raise ValueError(f"The mixture should look like {example}.")
        if content.get("version", MIXTURE_VERSION) != MIXTURE_VERSION:
            raise ValueError(
                f"The mixture has version {content['version']!r}, and this release reads "
                f"version {MIXTURE_VERSION}. Upgrade unbitrium-flwr."
            )
        for key in content:
            if key not in _KEYS:
                raise ValueError(f"Unknown key {key!r} in the mixture. {suggestion(key, _KEYS)}")
        if not {"weights", "alphas"} <= content.keys():
            raise ValueError(f'The mixture needs "weights" and "alphas", as in {example}.')
        try:
            sizes = LogNormalSizes(**content["sizes"]) if "sizes" in content else None
            return cls.of(content["weights"], content["alphas"], content.get("class_names"), sizes)
        except TypeError as error:
            raise ValueError(
                'In a mixture, "class_names" is a list of names, and "sizes" holds "sigma" and '
                f'"median": {error}.'
            ) from error


def _alpha_table(alphas: Any) -> tuple[NDArray[np.float64], tuple[str, ...] | None]:
    """Lay the components' alphas out as a table, with its columns' names if it has any."""
    widths = [len(row) for row in alphas if isinstance(row, list | tuple) or np.ndim(row)]
    names = None
    if widths:
        rows = [[row] * widths[0] if np.isscalar(row) else row for row in alphas]
    else:
        by_name = [
            {str(k): v for k, v in row.items()}
            if isinstance(row, Mapping)
            else {OTHER_CLASSES: row}
            for row in alphas
        ]
        named = dict.fromkeys(name for row in by_name for name in row if name != OTHER_CLASSES)
        names = (*named, OTHER_CLASSES)
        rows = [[row.get(name, row.get(OTHER_CLASSES, 0)) for name in names] for row in by_name]
    table = non_negative("Alphas", rows)
    if table.ndim != 2:
        raise ValueError(f"Alphas must be a components x classes table, not shape {table.shape}.")
    if not table.any(axis=1).all():
        raise ValueError(
            f"Component {table.any(axis=1).argmin()} has no alpha above 0, so its clients could "
            "hold no class. Raise one of its alphas."
        )
    lowest, highest = ALPHA_RANGE
    extreme = table[(table > highest) | ((table > 0) & (table < lowest))]
    if extreme.size:
        raise ValueError(f"An alpha is 0 or from {lowest:g} to {highest:g}, not {extreme[0]:g}.")
    return table, names


def _find_classes(columns: tuple[str, ...], names: Sequence[str]) -> list[int]:
    """Return the position among the data's classes of each named column."""
    wanted = columns[:-1] if columns[-1] == OTHER_CLASSES else columns
    loose = {name.casefold(): number for number, name in enumerate(names)}
    exact = {name: number for number, name in enumerate(names)}
    found = [exact.get(name, loose.get(name.casefold(), -1)) for name in wanted]
    if -1 not in found:
        if len(set(found)) < len(found):
            raise ValueError(f"The mixture names a class twice: {listing(wanted)}.")
        return found
    if wanted != columns or max(found) >= 0:
        unknown = wanted[found.index(-1)]
        raise ValueError(
            f"The mixture names class {unknown!r}, which the data does not have. "
            f"{suggestion(unknown, names)} Alphas without names are matched by position."
        )
    # A mixture fitted to one federation's classes, simulated on another data set.
    if len(wanted) > len(names):
        raise ValueError(
            f"The mixture has {len(wanted)} classes ({listing(wanted)}), but the data has only "
            f"{len(names)}. Use a data set with more classes, or merge classes before fitting."
        )
    pairs = (f"{ours} -> {theirs}" for ours, theirs in zip(wanted, names, strict=False))
    _LOG.warning("The mixture's classes are matched to the data's by position: %s", listing(pairs))
    return list(range(len(wanted)))

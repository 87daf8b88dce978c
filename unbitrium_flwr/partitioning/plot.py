"""A picture of the clients' label clusters."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbitrium_flwr._extras import needs_simulation_extra
from unbitrium_flwr.partitioning.checks import non_negative

with needs_simulation_extra("plot_clusters"):
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

# More would not be seen, and would only make an SVG larger.
_MOST_COLUMNS = 400
_MOST_POINTS = 500
_MOST_NAMES = 25
_MOST_COLOURS = 10


def plot_clusters(
    counts: ArrayLike,
    assignments: ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
) -> Figure:
    """Draw the clients' label shares as a heat map, and their two principal components.

    Parameters
    ----------
    counts : array-like
        Clients x classes: the rows that each client holds.
    assignments : array-like, optional
        Each client's component, by which clients are grouped and coloured.
    class_names : sequence of str, optional
        The names of the columns of `counts`.

    Returns
    -------
    matplotlib.figure.Figure
        Of a large federation it shows an evenly spaced sample of the clients.
    """
    table = non_negative("counts", counts)
    if table.ndim != 2 or not table.size:
        raise ValueError(f"counts must be a clients x classes table, not shape {table.shape}.")
    components = np.zeros(len(table), int) if assignments is None else np.asarray(assignments)
    if components.shape != (len(table),):
        raise ValueError(f"There are {components.size} assignments for {len(table)} clients.")
    names = [str(name) for name in (range(table.shape[1]) if class_names is None else class_names)]
    if len(names) != table.shape[1]:
        raise ValueError(f"There are {len(names)} class names for {table.shape[1]} classes.")

    order = np.lexsort((table.argmax(axis=1), components))
    shares = table[order] / np.maximum(table.sum(axis=1), 1e-300)[order, None]
    figure = Figure(figsize=(10, 4), layout="constrained")
    heat, scatter = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_shares(heat, shares, names)
    grouped = None if assignments is None else components[order]
    if grouped is not None:
        _mark_components(heat, grouped)
    _draw_projection(scatter, shares, grouped)
    return figure


def _spaced(total: int, most: int) -> NDArray[np.intp]:
    return np.linspace(0, total - 1, min(total, most)).round().astype(np.intp)


def _colours(positions: NDArray[np.intp]) -> NDArray[np.float64]:
    return np.asarray(colormaps["tab10"](positions % _MOST_COLOURS))


def _draw_shares(axes: Axes, shares: NDArray[np.float64], names: list[str]) -> None:
    shown = shares[_spaced(len(shares), _MOST_COLUMNS)].T
    image = axes.imshow(
        shown,
        aspect="auto",
        cmap="Blues",
        vmin=0,
        interpolation="none" if len(names) <= _MOST_COLUMNS else "antialiased",
        extent=(0, len(shares), len(names) - 0.5, -0.5),
    )
    axes.figure.colorbar(image, ax=axes, format=PercentFormatter(1), pad=0.02)
    ticks = range(0, len(names), -(-len(names) // _MOST_NAMES))
    short = [names[i] if len(names[i]) <= 24 else names[i][:23] + "…" for i in ticks]
    axes.set_yticks(ticks, short, parse_math=False, usetex=False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel="Clients, sorted", title="Label shares of each client")


def _mark_components(axes: Axes, components: NDArray[np.int64]) -> None:
    """Draw a coloured bar over each component's clients, and a line between components."""
    _, starts, members = np.unique(components, return_index=True, return_counts=True)
    if len(starts) > 2 * _MOST_COLOURS:
        return
    above = axes.get_xaxis_transform()
    spans = list(zip(starts.tolist(), members.tolist(), strict=True))
    colours = _colours(np.arange(len(starts)))
    axes.broken_barh(spans, (1, 0.02), facecolors=colours, transform=above, clip_on=False)
    axes.vlines(starts[1:], 0, 1, transform=above, colors="0.2", linewidth=0.8)
    axes.set_title(axes.get_title(), pad=10)


def _draw_projection(
    axes: Axes, shares: NDArray[np.float64], components: NDArray[np.int64] | None
) -> None:
    shown = _spaced(len(shares), _MOST_POINTS)
    centred = shares[shown] - shares[shown].mean(axis=0)
    left, spread, _ = np.linalg.svd(centred, full_matrices=False)
    points = np.pad((left * spread)[:, :2], ((0, 0), (0, max(0, 2 - len(spread)))))
    found, position = np.unique(
        np.zeros(len(shares)) if components is None else components, return_inverse=True
    )
    for number, colour in enumerate(_colours(np.arange(min(len(found), _MOST_COLOURS)))):
        theirs = points[position[shown] % _MOST_COLOURS == number]
        label = f"{found[number]} ({np.count_nonzero(position == number):,})"
        axes.plot(*theirs.T, "o", color=colour, markersize=4, alpha=0.7, mew=0, label=label)
    if components is not None and len(found) <= _MOST_COLOURS:
        axes.legend(
            title="Component\n(clients)", frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
        )
    axes.set(xlabel="First principal axis", ylabel="Second principal axis")
    axes.set_title("Clients in label space")
    axes.spines[["top", "right"]].set_visible(False)

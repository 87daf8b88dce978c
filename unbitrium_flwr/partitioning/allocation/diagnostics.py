"""What a partition looks like, and how far it is from what the model drew."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.checks import listing


@dataclass(frozen=True)
class Diagnostics:
    """The measures of one partition. `print` shows them as a table.

    Attributes
    ----------
    num_components : int
        Components that have a client.
    component_sizes : tuple of int
        Clients in each component, empty ones included.
    inter_component_emd : float
        Total variation between two components' mean label shares, averaged over pairs.
    intra_component_variance : float
        Squared distance of a client's shares from its component's mean, averaged over clients.
    client_sizes : tuple of int
        The smallest, median and largest number of rows of a client.
    used_rows, unused_rows : int
        Rows of the data that some client holds, and that none holds.
    unlabelled_rows : int
        Unused rows that have no label.
    moved_rows : int
        Rows that clients took from another class than they drew, as that class had run out.
    mean_share_shift, max_share_shift : float
        Total variation between a client's drawn and actual shares, rounding included.
    size_shift : float
        Total variation between the clients' wished and actual shares of all rows.
    short_classes : tuple of str
        Classes of which the clients drew over 5% more than there is.
    absent_classes : tuple of str
        Classes without a row, which are left out of the draw.
    """

    num_components: int
    component_sizes: tuple[int, ...]
    inter_component_emd: float
    intra_component_variance: float
    client_sizes: tuple[int, ...]
    used_rows: int
    unused_rows: int
    unlabelled_rows: int
    moved_rows: int
    mean_share_shift: float
    max_share_shift: float
    size_shift: float
    short_classes: tuple[str, ...]
    absent_classes: tuple[str, ...]

    def __str__(self) -> str:
        lines = {
            "Components in use": self.num_components,
            "Clients per component": listing(self.component_sizes),
            "Inter-component EMD": f"{self.inter_component_emd:.3f}",
            "Intra-component variance": f"{self.intra_component_variance:.4f}",
            "Rows per client": "min {:,}, median {:,}, max {:,}".format(*self.client_sizes),
            "Rows used": f"{self.used_rows:,} of {self.used_rows + self.unused_rows:,}",
            "Rows without a label": self.unlabelled_rows or "",
            "Rows moved to another class": f"{self.moved_rows:,}",
            "Shift from drawn shares": (
                f"mean {self.mean_share_shift:.3f}, max {self.max_share_shift:.3f}"
            ),
            "Shift from wished sizes": f"{self.size_shift:.3f}",
            "Classes that ran short": listing(self.short_classes),
            "Classes without a row": listing(self.absent_classes),
        }
        return "\n".join(f"{name:<29}{value}" for name, value in lines.items() if value != "")


def cluster_measures(
    shares: NDArray[np.floating], components: NDArray[np.int64]
) -> tuple[float, float]:
    """Return the inter-component EMD and the intra-component variance."""
    _, component, members = np.unique(components, return_inverse=True, return_counts=True)
    by_component = shares[np.argsort(component, kind="stable")]
    starts = np.cumsum(members) - members
    means = np.add.reduceat(by_component, starts, dtype=np.float64) / members[:, None]
    by_component -= np.repeat(means.astype(shares.dtype), members, axis=0)
    variance = np.square(by_component, out=by_component).sum(dtype=np.float64) / len(shares)
    # In a sorted column the i-th gap separates i values from the rest, so pairs need no loop.
    below = np.arange(1, len(means))
    gaps = np.diff(np.sort(means, axis=0), axis=0).sum(axis=1)
    distance = (gaps * below * below[::-1]).sum() / max(1, len(means) * (len(means) - 1))
    return min(1.0, float(distance)), float(variance)


def total_variation(first: NDArray[np.floating], second: NDArray[np.floating]) -> NDArray:
    """Return the distance between distributions laid along the last axis."""
    return np.abs(first - second).sum(axis=-1, dtype=np.float64) / 2

"""Split labelled rows among clients by a mixture of Dirichlet-multinomials (MoDM).

Importing this package loads NumPy only. `MoDM` loads flwr-datasets on first access.
"""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports
from unbitrium_flwr.partitioning.allocation.diagnostics import Diagnostics
from unbitrium_flwr.partitioning.allocation.sizes import LogNormalSizes
from unbitrium_flwr.partitioning.mixture import Mixture
from unbitrium_flwr.partitioning.parsing import parse_mixture
from unbitrium_flwr.partitioning.presets import PRESETS
from unbitrium_flwr.partitioning.sampler import MoDMSampler

if TYPE_CHECKING:
    from unbitrium_flwr.partitioning.partitioner import MoDM

__all__ = [
    "PRESETS",
    "Diagnostics",
    "LogNormalSizes",
    "Mixture",
    "MoDM",
    "MoDMSampler",
    "parse_mixture",
]

__getattr__ = lazy_exports(__name__, {"MoDM": "partitioner"})

"""A mixture from one line of text, as a run config or a command line holds it."""

from collections.abc import Sequence
from pathlib import Path

from unbitrium_flwr.partitioning.checks import suggestion, whole_number
from unbitrium_flwr.partitioning.mixture import Mixture
from unbitrium_flwr.partitioning.presets import PRESETS, dirichlet


def parse_mixture(text: str, num_classes: int, class_names: Sequence[str] | None = None) -> Mixture:
    """Read a mixture, with one alpha for each class of a data set.

    Parameters
    ----------
    text : str
        A preset's name, "dirichlet:ALPHA", inline JSON, or the path of a mixture file.
    num_classes : int
        The number of classes in the data.
    class_names : sequence of str, optional
        Their names, for alphas given by name. By default "0", "1" and so on.

    Examples
    --------
    >>> parse_mixture("bimodal", 4).alphas.tolist()
    [[10.0, 10.0, 0.1, 0.1], [0.1, 0.1, 10.0, 10.0]]
    >>> parse_mixture('{"weights": [1], "alphas": [{"b": 2}]}', 2, ["a", "b"]).alphas.tolist()
    [[0.0, 2.0]]
    """
    whole_number("num_classes", num_classes, 1)
    names = [str(name) for name in (range(num_classes) if class_names is None else class_names)]
    if len(names) != num_classes:
        raise ValueError(f"There are {len(names)} class names for {num_classes} classes.")
    return read_mixture(text.strip(), num_classes).for_classes(names)


def read_mixture(text: str, num_classes: int) -> Mixture:
    """Read a mixture as it is written, before it is fitted to a data set's classes."""
    if text.startswith(("{", "[")):
        return Mixture.from_json(text)
    preset = text.lower().replace("_", "-").replace(" ", "-")
    if preset in PRESETS:
        return PRESETS[preset](num_classes)
    kind, _, alpha = text.partition(":")
    if kind.strip().lower() == "dirichlet":
        try:
            return dirichlet(float(alpha))
        except ValueError as error:
            raise ValueError(
                f"Mixture {text!r} needs an alpha above 0, as in 'dirichlet:0.1' ({error})"
            ) from error
    path = Path(text).expanduser()
    if path.is_file():
        try:
            return Mixture.from_json(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
    if path.suffix == ".json" or len(path.parts) > 1:
        raise ValueError(
            f"There is no mixture file at {path.absolute()}. `unbitrium-flwr fit` writes one."
        )
    raise ValueError(
        f"Unknown mixture {text!r}. {suggestion(preset, [*PRESETS, 'dirichlet:0.1'])} "
        "Inline JSON and the path of a mixture file work too."
    )

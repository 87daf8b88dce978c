"""What the user says about a table of counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

NO_COLUMN = "none"


@dataclass(frozen=True)
class Layout:
    """The options of `unbitrium-flwr fit`. None leaves a question to the table."""

    client_column: str | None = None
    label_column: str | None = None
    count_column: str | None = None
    ignore_columns: Sequence[str] = ()
    classes_in: Literal["rows", "columns"] | None = None
    header: bool | None = None
    not_percentages: bool = False

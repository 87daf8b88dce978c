"""A table is rows of text by column title."""

Rows = list[dict[str, str]]
NAMING_COLUMNS = ("Sweep", "Arm", "Metric")


def aligned(rows: Rows) -> Rows:
    """Give all rows the same columns, less those that are empty throughout."""
    titles = dict.fromkeys(title for row in rows for title in row)
    filled = [title for title in titles if any(row.get(title) for row in rows)]
    return [{title: row.get(title, "") for title in filled} for row in rows]

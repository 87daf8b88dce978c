"""Carry several clients' messages in one Flower message.

Flower's simulator looks at every SuperNode for every pending message, and hands a node one
message each 0.1 s. Hosting many clients on a node makes idle clients cost nothing.
"""

from collections.abc import Mapping

from flwr.app import RecordDict


def nest(parts: Mapping[str, RecordDict]) -> RecordDict:
    """Put several RecordDicts into one. Part names hold no slash."""
    return RecordDict(
        {f"{name}/{key}": record for name, part in parts.items() for key, record in part.items()}
    )


def unnest(content: RecordDict) -> dict[str, RecordDict]:
    """Undo `nest`. A part that was empty is absent."""
    parts: dict[str, RecordDict] = {}
    for path, record in content.items():
        name, _, key = path.partition("/")
        if name not in parts:
            parts[name] = RecordDict()
        parts[name][key] = record
    return parts

"""Read and build the Message API's records without copying arrays."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.screening.reply import by_content, spelled_out

NUMPY_STYPE = "numpy.ndarray"

_dtype_name = lru_cache(maxsize=64)(str)  # NumPy takes microseconds to name a type


def view_array(array: Array) -> np.ndarray:
    """Return a read-only NumPy view of an Array's bytes, where `Array.numpy()` copies them.

    Raises
    ------
    ValueError
        If the bytes are not one whole array of numbers.

    Examples
    --------
    >>> view_array(Array(np.arange(3.0)))
    array([0., 1., 2.])
    """
    return npy.view(array.data)


def canonical_order(replies: Iterable[Message]) -> list[Message]:
    """Sort replies by their content, errors last, whatever their arrival and their ids.

    A strategy inside `DriftStrategy` receives its replies in such an order already.
    """
    messages = list(replies)

    def tensors(message: Message) -> list[bytes]:
        records = sorted(records_of(message.content, ArrayRecord).items())
        return [record[name].data for _, record in records for name in sorted(record)]

    answered = (message for message in messages if not message.has_error())
    failed = (message for message in messages if message.has_error())
    return [
        *by_content(answered, tensors, lambda message: other_values(message.content)),
        *sorted(failed, key=lambda message: (message.error.code, message.error.reason or "")),
    ]


def other_values(content: RecordDict) -> str:
    """Spell out a message's metrics and configs."""
    return spelled_out(
        {key: spelled_out(r) for key, r in content.items() if not isinstance(r, ArrayRecord)}
    )


def records_of[R](content: RecordDict, kind: type[R]) -> dict[str, R]:
    """Return the records of one kind; `RecordDict.array_records` takes many times as long."""
    items: Iterable[tuple[str, Any]] = content.items()
    # isinstance is slow on abstract classes, which records are.
    return {key: record for key, record in items if kind in type(record).__mro__}


def to_tensors(record: ArrayRecord) -> dict[str, bytes]:
    """Return each array's bytes by name."""
    return {name: array.data for name, array in record.items()}


def to_record(tensors: Mapping[str, bytes], like: ArrayRecord | None = None) -> ArrayRecord:
    """Wrap `.npy` bytes in a record, reusing the arrays of `like` that hold the very same."""
    record = ArrayRecord()
    for name, data in tensors.items():
        if like is not None and name in like and like[name].data is data:
            record[name] = like[name]
        else:
            header = npy.read_header(data)
            record[name] = Array(_dtype_name(header.dtype), header.shape, NUMPY_STYPE, data)
    return record

"""What a worker does for the ClientApp."""

from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict

from unbitrium_flwr.app.job import Job, Stream, random_stream
from unbitrium_flwr.app.transport.bundles import nest, unnest
from unbitrium_flwr.app.worker.clients import Letter, run_client_app, train_client
from unbitrium_flwr.app.worker.devices import device_name
from unbitrium_flwr.app.worker.workplace import Workplace
from unbitrium_flwr.strategies.flower.records import view_array
from unbitrium_flwr.training.local import loop
from unbitrium_flwr.training.local.examples import Examples
from unbitrium_flwr.training.seeding import seeded


def initialize(content: RecordDict) -> RecordDict:
    """Return the seeded initial model: what travels, and what is only stored at the end."""
    place = Workplace.of(Job.of(content))
    model = place.model
    if place.algorithm.app is None:
        names, trained = model.changing, set(model.trained)
    else:  # A ClientApp expects the whole state dict.
        names = list(model.tensors)
        trained = {name for name, tensor in model.tensors.items() if tensor.requires_grad}
    facts = {
        "untrained": [name for name in names if name not in trained],
        "device": device_name(place.device),
    }
    return RecordDict(
        {
            "arrays": model.first_record(names),
            "constants": model.first_record([n for n in place.constants() if n not in names]),
            "aliases": ConfigRecord(dict(model.aliases)),
            "facts": ConfigRecord(cast(Any, facts)),
        }
    )


def train_clients(message: Message, context: Context) -> RecordDict:
    """Train each client in the bundle, and return their replies and states."""
    parts, answers = unnest(message.content), {}
    place = Workplace.of(Job.of(parts.pop("run")))
    for client, part in parts.items():
        letter = Letter.read(int(client), part)
        if place.algorithm.app is None:
            answers[client] = train_client(place, letter)
        else:
            answers[client] = run_client_app(place, letter, message, context)
    return nest(answers)


def evaluate_part(content: RecordDict) -> RecordDict:
    """Run the model on blocks of test and validation rows."""
    place, part = Workplace.of(Job.of(content)), cast(dict[str, Any], content["part"])
    data, reusable, found = place.data, place.model, RecordDict()
    for block in part["blocks"]:
        split, *span = block.split()
        rows = np.arange(*map(int, span))
        if split == "test":
            examples = Examples(data.test_inputs, data.test_labels, rows, reusable.tokens)
        else:
            rows = view_array(content.array_records["validation"]["rows"])[rows]
            examples = Examples(data.train_inputs, data.train_labels, rows, reusable.tokens)
        model = place.load(content.array_records["arrays"], training=False)
        with seeded(random_stream(place.job.settings.seed, Stream.SCORING, int(span[0]))):
            arrays = loop.evaluate(
                model, place.task, examples, part["batch"], part["wanted"], bfloat16=place.bfloat16
            )
        found[block] = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    return found

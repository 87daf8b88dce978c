"""Be one client for a round: with the local loop and its rules, or as the user's ClientApp."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from unbitrium_flwr.app.job import Stream, random_stream
from unbitrium_flwr.app.transport.bundles import nest, unnest
from unbitrium_flwr.app.worker.workplace import Workplace
from unbitrium_flwr.strategies.flower import numpy_clients
from unbitrium_flwr.strategies.flower.records import records_of, view_array
from unbitrium_flwr.training.local import loop
from unbitrium_flwr.training.local.augmentation import build_augmentations
from unbitrium_flwr.training.local.examples import Rows, current_examples
from unbitrium_flwr.training.local.optimizers import build_optimizer
from unbitrium_flwr.training.seeding import seeded
from unbitrium_flwr.training.settings import LocalSettings


@dataclass(frozen=True)
class Letter:
    """What the server sends to one client."""

    client: int
    clients: int
    round: int
    most_epochs: int | None
    rows: Rows
    content: RecordDict
    state: RecordDict

    @classmethod
    def read(cls, client: int, part: RecordDict) -> Letter:
        """Undo `HostedClients.letter`."""
        parts = unnest(part)
        place = cast(dict[str, int], parts["client"]["place"])
        rows = view_array(parts["client"].array_records["data"]["rows"])
        content, state = (parts.get(name) or RecordDict() for name in ("content", "state"))
        return cls(
            client, place["clients"], place["round"], place.get("most-epochs"), rows, content, state
        )

    def key_of(self, kind: type, usual: str) -> str | None:
        """Return the name of the model's or the config's record, which a strategy may choose."""
        keys: dict[str, Any] = records_of(self.content, kind)
        return usual if usual in keys else next(iter(keys), None)

    @property
    def config(self) -> ConfigRecord:
        """The server's config."""
        key = self.key_of(ConfigRecord, "config")
        return ConfigRecord() if key is None else cast(ConfigRecord, self.content[key])


def train_client(place: Workplace, letter: Letter) -> RecordDict:
    """Run the local loop, and return the reply, the client's state and the work done."""
    settings, code_dir = place.job.settings, place.job.host.code_dir
    if (key := letter.key_of(ArrayRecord, "arrays")) is None:
        raise ValueError("the strategy's message holds no arrays")
    arrays = cast(ArrayRecord, letter.content[key])
    model = place.load(arrays, training=True)
    asked = LocalSettings.read(letter.config, lr=settings.lr, epochs=settings.local_epochs)
    done = dataclasses.replace(asked, epochs=min(asked.epochs, letter.most_epochs or asked.epochs))

    rng = random_stream(settings.seed, Stream.BATCHES, letter.round, letter.client)
    with seeded(rng):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = build_optimizer(
            settings.optimizer, weights, done.lr, settings.momentum, settings.weight_decay, code_dir
        )
        client = loop.Client(
            model,
            place.task,
            optimizer,
            done,
            place.examples(letter.rows),
            rules=place.algorithm.build_rules(settings.algorithm_options),
            id=letter.client,
            round=letter.round,
            momentum=settings.momentum,
            bfloat16=place.bfloat16,
            message=letter.content,
            state=letter.state,
        )
        changes = random_stream(settings.seed, Stream.AUGMENTATION, letter.round, letter.client)
        augmentations = build_augmentations(settings.augment, code_dir, changes)
        loss = loop.train(client, rng, settings.batch_size, augmentations)

    metrics = {"num-examples": len(letter.rows), "train-loss": loss, **asked.confirmation()}
    reply = RecordDict(
        {
            key: place.model.record(list(arrays)),
            "metrics": MetricRecord({**metrics, **client.metrics}),
            **client.reply,
        }
    )
    work = {"local-steps": client.steps, "local-examples": len(letter.rows) * done.epochs}
    about = RecordDict({"work": MetricRecord(cast(Any, work))})
    return nest({"content": reply, "state": _sound(client.state), "client": about})


def run_client_app(
    place: Workplace, letter: Letter, carrier: Message, outer: Context
) -> RecordDict:
    """Hand the user's ClientApp the message and the context that its own SuperNode would."""
    settings, app = place.job.settings, cast(ClientApp, place.algorithm.app)
    if letter.most_epochs is not None:
        letter.config["local-epochs"] = letter.most_epochs
    scalars = (settings.model_dump() | settings.options).items()
    context = Context(
        run_id=outer.run_id,
        node_id=letter.client,
        node_config={"partition-id": letter.client, "num-partitions": letter.clients},
        state=letter.state,
        run_config={key: value for key, value in scalars if isinstance(value, int | float | str)},
    )
    message, arrays = copy.copy(carrier), letter.key_of(ArrayRecord, "arrays") or "arrays"
    numpy_client = numpy_clients.is_behind(app)
    message.content = letter.content
    if numpy_client:
        message.content = numpy_clients.request(letter.content.array_records[arrays], letter.config)
    token = current_examples.set(place.examples(letter.rows))
    try:
        with seeded(random_stream(settings.seed, Stream.BATCHES, letter.round, letter.client)):
            reply = app(message, context)
    finally:
        current_examples.reset(token)
    if reply.has_error():
        raise RuntimeError(f"{settings.client} replied with an error: {reply.error.reason}")
    content = reply.content
    if numpy_client:
        model, metrics = numpy_clients.reply(content, list(letter.content.array_records[arrays]))
        content = RecordDict({arrays: model, "metrics": metrics})
    if not content.array_records:
        raise ValueError(f"{settings.client} replied without an ArrayRecord")
    return nest({"content": content, "state": _sound(context.state)})


def _sound(state: RecordDict) -> RecordDict:
    """The reply of a client that diverged is rejected, so its earlier state has to stay."""
    arrays = (
        array for record in records_of(state, ArrayRecord).values() for array in record.values()
    )
    return state if all(np.isfinite(view_array(array)).all() for array in arrays) else RecordDict()

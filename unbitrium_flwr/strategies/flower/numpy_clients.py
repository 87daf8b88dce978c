"""Talk to a ClientApp that is built on a `NumPyClient`.

Flower has no public way to recognise one, or to name the records of the fit API.
"""

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from unbitrium_flwr.strategies.flower.records import to_record


def is_behind(app: ClientApp) -> bool:
    """Say whether the app was made with a `client_fn`."""
    return app._call is not None


def request(arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
    """Return the content that calls `fit`. Its mu is spelled with an underscore."""
    mu = {"proximal_mu": config["proximal-mu"]} if "proximal-mu" in config else {}
    return RecordDict(
        {
            "fitins.parameters": ArrayRecord(dict(arrays)),
            "fitins.config": ConfigRecord({**config, **mu}),
        }
    )


def reply(content: RecordDict, names: list[str]) -> tuple[ArrayRecord, MetricRecord]:
    """Return the arrays that `fit` returned, under the model's names, and its metrics."""
    arrays = content.array_records["fitres.parameters"].values()
    if len(arrays) != len(names):
        raise ValueError(f"fit returned {len(arrays)} arrays for the model's {len(names)}")
    told = content.config_records["fitres.metrics"].items()
    metrics = MetricRecord({k: v for k, v in told if type(v) in (int, float)})  # type: ignore[misc]
    metrics["num-examples"] = content.metric_records["fitres.num_examples"]["num_examples"]
    record = to_record({name: array.data for name, array in zip(names, arrays, strict=True)})
    return record, metrics

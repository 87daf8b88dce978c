"""The settings of one run, as the run config and a study's file spell them."""

import difflib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from unbitrium_flwr.algorithms import TITLES
from unbitrium_flwr.algorithms.parts import CLIENT_ONLY
from unbitrium_flwr.control.presets import CONTROLLERS
from unbitrium_flwr.partitioning.parsing import read_mixture
from unbitrium_flwr.training.data.sources import check_dataset_name, is_generated, is_import_path
from unbitrium_flwr.training.tasks import TASKS
from unbitrium_flwr.training.tasks.metrics import CLASS_METRICS, METRICS

OPTIMIZERS = ("sgd", "adam", "adamw")
AUGMENTATIONS = ("crop", "flip")
REFERENCES = ("centralized", "iid")
MODEL_NAMES = ("logistic", "mlp", "lenet", "resnet18", "resnet18-gn")
# Our name -> the class in flwr_datasets.partitioner.
FLOWER_PARTITIONERS = {
    "iid": "IidPartitioner",
    "dirichlet": "DirichletPartitioner",
    "inner-dirichlet": "InnerDirichletPartitioner",
    "shard": "ShardPartitioner",
    "pathological": "PathologicalPartitioner",
    "linear": "LinearPartitioner",
    "square": "SquarePartitioner",
    "exponential": "ExponentialPartitioner",
    "size": "SizePartitioner",
}
DEFAULT_CLIENTS = 20
MAX_CLIENTS = 1_000_000
_SIZE_RULES = ("equal", "lognormal", "fitted")
MODM_ONLY = (
    "mixture",
    "client_sizes",
    "use_all_rows",
    "follow_frequencies",
    "with_replacement",
    "min_client_size",
)
# What users call a setting when they guess.
_GUESSES = {
    "mu": "proximal-mu",
    "rounds": "num-server-rounds",
    "epochs": "local-epochs",
    "learning-rate": "lr",
    "clients": "num-clients",
    "fraction": "fraction-train",
    "client-fraction": "fraction-train",
    "data": "dataset",
    "algorithm": "strategy",
}


def suggestion(word: str, choices: Collection[str]) -> str:
    """Return " Did you mean ...?", or nothing if no choice is close."""
    word = word.lower().replace("_", "-")
    close = [_GUESSES[word]] if _GUESSES.get(word) in choices else []
    lowered = {choice.lower().replace("_", "-"): choice for choice in choices}
    close += [lowered[match] for match in difflib.get_close_matches(word, lowered, n=1)]
    return f" Did you mean {close[0]!r}?" if close else ""


def _one_of(choices: Collection[str], *, or_import_path: bool = False) -> AfterValidator:
    def check(value: str) -> str:
        if or_import_path and ":" in value:
            return value
        if value.lower() in choices:
            return value.lower()
        own = ", or MODULE:FUNCTION" if or_import_path else ""
        raise ValueError(
            f"choose {', '.join(filter(None, choices))}{own}.{suggestion(value, choices)}"
        )

    return AfterValidator(check)


def _table_from_json(value: Any) -> Any:
    return json.loads(value or "{}") if isinstance(value, str) else value


def _json_from_table(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, Mapping) else value


def _list_from_text(value: Any) -> Any:
    """A run config holds no lists, so "a, b" stands for one."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _names_from_text(value: Any) -> Any:
    """As `_list_from_text`, for names that may hold spaces."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


class Table(BaseModel):
    """A checked table with hyphenated keys."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
    )

    @classmethod
    def key_names(cls) -> list[str]:
        """Return the keys that the table takes."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def parse(cls, values: Mapping[str, Any], other_keys: Collection[str] = ()) -> Self:
        """Validate, or raise a ValueError with one plain line for each mistake."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            known = [*cls.key_names(), *other_keys]
            raise ValueError("\n".join(_explain(e, known) for e in error.errors())) from None


def _explain(error: Mapping[str, Any], known_keys: Collection[str]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    key = error["loc"][0]
    if error["type"] == "extra_forbidden":
        return f"unknown key {key!r}.{suggestion(key, known_keys)}"
    return f"{key} = {error['input']!r}: {message[0].lower()}{message[1:]}"


class Host(Table):
    """Settings about this machine, which a stored run does not depend on."""

    data_dir: str = ""
    code_dir: str = ""
    device: Annotated[str, _one_of(("auto", "cpu", "cuda", "mps"))] = "auto"
    deterministic: bool = True


class RunSettings(Table):
    """Everything that decides a run's results. docs/reference.md explains each.

    A run that was stored before a key existed gets that key's default, so the default of a new
    key must be what runs did without it, unless `BEFORE_THE_KEY` says otherwise.
    """

    # A list here is one value.
    LIST_KEYS: ClassVar = ("client-sizes", "metrics", "augment", "ignore-columns")
    # What runs did before these keys existed, where that is not the default.
    BEFORE_THE_KEY: ClassVar = {"follow-frequencies": False, "pixels": "uint8"}

    strategy: Annotated[str, _one_of(TITLES, or_import_path=True)] = "fedavg"
    options: Annotated[dict[str, Any], BeforeValidator(_table_from_json)] = Field({})
    client: Annotated[str, _one_of(("", *CLIENT_ONLY), or_import_path=True)] = ""
    proximal_mu: float = Field(0.01, ge=0)
    controller: Annotated[str, _one_of(("off", *CONTROLLERS), or_import_path=True)] = "off"
    early_stopping: bool = True
    min_clients: int = Field(5, ge=1)

    num_server_rounds: int = Field(10, ge=1, le=1_000_000)
    local_epochs: int = Field(2, ge=0, le=100_000)
    optimizer: Annotated[str, _one_of(OPTIMIZERS, or_import_path=True)] = "sgd"
    lr: float = Field(0.1, gt=0)
    lr_decay: float = Field(1.0, gt=0, le=1)
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    batch_size: int = Field(16, ge=1)
    precision: Annotated[str, _one_of(("float32", "bfloat16"))] = "float32"
    augment: Annotated[
        list[Annotated[str, _one_of(AUGMENTATIONS, or_import_path=True)]],
        BeforeValidator(_list_from_text),
    ] = Field([])

    task: Annotated[str, _one_of(TASKS, or_import_path=True)] = "classification"
    metrics: Annotated[
        list[Annotated[str, _one_of(METRICS, or_import_path=True)]],
        BeforeValidator(_list_from_text),
    ] = Field([])
    validation: float = Field(0.0, ge=0, lt=1)
    eval_every: int = Field(1, ge=1)

    num_clients: int = Field(0, ge=0, le=MAX_CLIENTS)
    fraction_train: float = Field(0.5, gt=0, le=1)
    stragglers: float = Field(0.0, ge=0, lt=1)
    drop_stragglers: bool = False

    model: Annotated[str, _one_of(MODEL_NAMES, or_import_path=True)] = "mlp"
    dataset: Annotated[str, AfterValidator(check_dataset_name)] = "digits"
    label_column: str = ""
    client_column: str = ""
    split_column: str = ""
    ignore_columns: Annotated[list[str], BeforeValidator(_names_from_text)] = Field([])
    pixels: Literal["auto", "uint8", "none"] = "auto"
    reference: Annotated[str, _one_of(("", *REFERENCES))] = ""
    partitioner: Annotated[str, _one_of(("auto", "modm", "natural", *FLOWER_PARTITIONERS))] = "auto"
    partitioner_options: Annotated[dict[str, Any], BeforeValidator(_table_from_json)] = Field({})
    mixture: Annotated[str, BeforeValidator(_json_from_table)] = "geographic"
    client_sizes: Annotated[str, _one_of(_SIZE_RULES)] | int | list[int] = "equal"
    use_all_rows: bool | Literal["auto"] = "auto"
    follow_frequencies: bool = True
    with_replacement: bool = False
    min_client_size: int = Field(1, ge=1)
    seed: int = Field(0, ge=0, lt=2**63)

    @classmethod
    def parse_stored(cls, values: Mapping[str, Any]) -> Self:
        """Read the settings of a stored run, which may be older than some keys."""
        return cls.parse({**cls.BEFORE_THE_KEY, **values})

    @property
    def split(self) -> str:
        """The partitioner, with "auto" settled."""
        if self.partitioner != "auto":
            return self.partitioner
        return "natural" if is_generated(self.dataset) or self.client_column else "modm"

    @property
    def algorithm_options(self) -> dict[str, Any]:
        """The options, with FedProx's mu."""
        return (
            self.options | {"proximal-mu": self.proximal_mu}
            if self.strategy == "fedprox"
            else self.options
        )

    def import_paths(self) -> dict[str, str]:
        """Return each MODULE:NAME of the user's that the run loads, by what it is for."""
        single = ("model", "controller", "dataset", "strategy", "client", "task", "optimizer")
        named = {key: getattr(self, key) for key in single}
        named |= {f"metric {name}": name for name in self.metrics}
        named |= {f"augmentation {name}": name for name in self.augment}
        return {what: name for what, name in named.items() if is_import_path(name)}

    def as_reference(self, kind: str) -> Self:
        """Return plain FedAvg on the same training rows, pooled or dealt out at random."""
        plain = ("strategy", "options", "client", "proximal_mu", "controller", "stragglers")
        defaults = {name: type(self).model_fields[name].default for name in plain}
        return self.model_copy(update={**defaults, "drop_stragglers": False, "reference": kind})

    def unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect whatever their value, each with what it needs."""
        needs: dict[str, str] = {}
        if self.strategy != "fedprox":
            needs["proximal_mu"] = 'strategy = "fedprox"'
        if self.optimizer in ("adam", "adamw"):
            needs["momentum"] = 'optimizer = "sgd"'
        if self.split != "modm":
            needs |= dict.fromkeys(MODM_ONLY, 'partitioner = "modm"')
        if self.split not in FLOWER_PARTITIONERS:
            needs["partitioner_options"] = "one of Flower's partitioners"
        return {name.replace("_", "-"): need for name, need in needs.items()}

    def idle_keys(self) -> dict[str, str]:
        """Return those of the `unused_keys` that are set."""
        chosen = self.model_dump(exclude_defaults=True)
        return {key: need for key, need in self.unused_keys().items() if key in chosen}

    def refuse_idle_keys(self) -> None:
        """Raise if a setting would have no effect."""
        for key, need in self.idle_keys().items():
            raise ValueError(f"{key} has no effect here: it needs {need}")

    def with_clients(self, default: int) -> Self:
        """Settle `num-clients = 0`, unless the data bring their own clients."""
        if self.num_clients or self.split == "natural":
            return self
        return self.model_copy(update={"num_clients": default})

    def with_mixture_read(self, folder: Path) -> Self:
        """Check the mixture, and put a file's content in place of its path."""
        path = folder / Path(self.mixture).expanduser()
        if not self.mixture.lstrip().startswith("{") and (path.suffix == ".json" or path.is_file()):
            return self.model_copy(update={"mixture": read_mixture(str(path), 1).to_json()})
        read_mixture(self.mixture, 10)
        return self

    @model_validator(mode="before")
    @classmethod
    def _default_rate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The rate that suits SGD on a cross-entropy ruins these."""
        if values.get("lr") == "auto":  # A run config cannot leave a key out.
            values = {key: value for key, value in values.items() if key != "lr"}
        if str(values.get("optimizer")).lower() in ("adam", "adamw"):
            return {"lr": 0.001} | values
        return {"lr": 0.01} | values if str(values.get("task")).lower() == "regression" else values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.stragglers and self.local_epochs < 2:
            raise ValueError("stragglers do fewer epochs, so local-epochs must be 2 or more")
        if self.strategy == "fednova" and self.optimizer != "sgd":
            raise ValueError(f"fednova counts steps of SGD, not of {self.optimizer}")
        if self.task == "regression":
            for name in {self.strategy, self.client, *self.metrics} & {"fedlc", *CLASS_METRICS}:
                raise ValueError(f"{name} needs classes, but the task is regression")
        if self.strategy == "fedprox" and {"proximal-mu", "proximal_mu"} & self.options.keys():
            raise ValueError("proximal-mu is a setting of its own: take it out of options")
        return self

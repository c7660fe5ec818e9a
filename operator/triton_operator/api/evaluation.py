"""spec.evaluation: the data on which a change is compared with the served version, and the bounds that it must meet."""

import re
from enum import StrEnum
from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from triton_operator.api import uri
from triton_operator.api.base import ApiModel, cel
from triton_operator.api.secret import SecretRef

DATA_SUFFIXES = (".parquet", ".csv", ".jsonl", ".npz")

_NEEDS_BOUND = "a requirement needs min, max, maxDrop or maxRatio"
_RATIO_METRICS = "maxRatio applies only to MAE, RMSE and Latency; use maxDrop"
_AGREEMENT_BOUNDS = "Agreement is already measured against the served version; give it min"
_NEEDS_TARGET = "target is required for every metric but Agreement and Latency"


class Metric(StrEnum):
    ACCURACY = "Accuracy"
    F1 = "F1"
    AUC = "AUC"
    MAE = "MAE"
    RMSE = "RMSE"
    AGREEMENT = "Agreement"
    LATENCY = "Latency"

    @property
    def lower_is_better(self) -> bool:
        return self in (Metric.MAE, Metric.RMSE, Metric.LATENCY)

    @property
    def needs_target(self) -> bool:
        return self not in (Metric.AGREEMENT, Metric.LATENCY)


class Requirement(ApiModel):
    """A metric, and the bounds that a change must meet on it."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            ("self.metric != 'Agreement' || !has(self.maxDrop) && !has(self.maxRatio)", _AGREEMENT_BOUNDS),
            ("self.metric in ['MAE', 'RMSE', 'Latency', 'Agreement'] || !has(self.maxRatio)", _RATIO_METRICS),
            ("has(self.min) || has(self.max) || has(self.maxDrop) || has(self.maxRatio)", _NEEDS_BOUND),
        )
    )

    metric: Metric
    """F1 is the macro average. Agreement is with the served version. Latency is the median for one row, in milliseconds."""  # noqa: E501
    min: float | None = Field(default=None, allow_inf_nan=False)
    """The lowest value that passes. It also holds for a first version."""
    max: float | None = Field(default=None, allow_inf_nan=False)
    """The highest value that passes. It also holds for a first version."""
    max_drop: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """How much worse than the served version's the value may be. With nothing served, this passes."""
    max_ratio: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The most times the served version's MAE, RMSE or Latency that passes. With nothing served, this passes."""

    @property
    def needs_served_version(self) -> bool:
        return self.metric is Metric.AGREEMENT or self.max_drop is not None or self.max_ratio is not None

    @model_validator(mode="after")
    def _bounds_suit_metric(self) -> Self:
        if self.metric is Metric.AGREEMENT and (self.max_drop, self.max_ratio) != (None, None):
            raise ValueError(_AGREEMENT_BOUNDS)
        if self.max_ratio is not None and not self.metric.lower_is_better:
            raise ValueError(_RATIO_METRICS)
        if {self.min, self.max, self.max_drop, self.max_ratio} == {None}:
            raise ValueError(_NEEDS_BOUND)
        return self


class Evaluation(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel(
            ("has(self.target) || self.require.all(r, r.metric in ['Agreement', 'Latency'])", _NEEDS_TARGET)
        )
    )

    data: str = Field(min_length=1, max_length=uri.MAX_LENGTH)
    """A .parquet, .csv, .jsonl or .npz file whose columns are named after the model's inputs: a URI in any store, or a path in the source."""  # noqa: E501
    secret_ref: SecretRef | None = None
    """A Secret with the credentials for the data. Without it, data in the source's store is read as the source is, and other data with the operator's identity if the administrator shares it."""  # noqa: E501
    target: str | None = Field(default=None, min_length=1, max_length=253)
    """The column of right answers. Agreement and Latency need none."""
    output: str | None = Field(default=None, min_length=1, max_length=253)
    """The output to evaluate, where the model has several that would fit."""
    agree_by: Literal["Label", "Cosine", "Tolerance"] | None = None
    """What Agreement is: the share of equal labels, the mean cosine, or the share of rows within the tolerance. Chosen by the output if unset."""  # noqa: E501
    tolerance: float = Field(default=1e-3, ge=0)
    """For Agreement by Tolerance: a value may differ by this much, or by this fraction of the served version's value if that is more."""  # noqa: E501
    require: list[Requirement] = Field(min_length=1, max_length=16)
    """The bounds. A change that misses any of them is refused."""

    @property
    def has_uri(self) -> bool:
        return "://" in self.data

    @property
    def shown(self) -> str:
        """The data's URI or path as messages may quote it."""
        return uri.shown(self.data)

    @property
    def suffix(self) -> str | None:
        """The ending that tells the data's file format."""
        return next((each for each in DATA_SUFFIXES if self.shown.lower().endswith(each)), None)

    @property
    def metrics(self) -> list[Metric]:
        return list(dict.fromkeys(each.metric for each in self.require))

    @property
    def needs_served_version(self) -> bool:
        return any(each.needs_served_version for each in self.require)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.target is None and any(metric.needs_target for metric in self.metrics):
            raise ValueError(_NEEDS_TARGET)
        if self.has_uri and not re.fullmatch(uri.PATTERN, self.data):
            raise ValueError("data must be a path in the source, or a URI such as s3://BUCKET/KEY")
        if not self.suffix:
            raise ValueError(f"data must name a file that ends in {', '.join(DATA_SUFFIXES)}")
        return self

"""One small Linear: the quickest way through the whole path."""

from __future__ import annotations

from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import Model, Values, linear

FEATURES = 256


def build(values: Values, spec: ModelSpec) -> Model:
    return Model(linear(values, FEATURES, FEATURES), (values.floats(spec.batch, FEATURES),))

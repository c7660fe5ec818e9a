"""Reads scikit-learn's transformers. Each is followed operation by operation, so that it rounds as the library does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import compose, decomposition, feature_selection, frozen, impute, pipeline, preprocessing
from sklearn.impute._iterative import IterativeImputer  # its public name needs an experimental switch

from triton_operator.conversion.export.tables.program import (
    Feature,
    Features,
    Program,
    Scaling,
    all_fp32,
    is_gap,
    unsupported,
)
from triton_operator.conversion.export.tables.readers import Readers
from triton_operator.errors import StallingError

UNSEEN = "\u2400 unseen"
"""A text that stands for any category that the model was not trained on."""
_READERS = Readers[Features]()
_reads = _READERS.register
_NEW_GAP = "is a gap, which the model was not trained on"
_UNCHANGING = (None, np.asarray, np.array)
# Fitted attributes that have the precision of the training data. StandardScaler has none: see precision.py.
_AS_FITTED = ("_fit_dtype", "data_min_", "max_abs_", "center_", "lambdas_", "components_")


def transform(program: Program, transformer: Any, x: Features) -> Features:
    """Adds the steps of a fitted transformer. A subclass may do anything, so only the classes themselves are known."""
    if transformer is None or transformer == "passthrough":
        return x
    if transformer == "drop" or not x:
        return []
    if type(transformer) not in _READERS:
        raise unknown(transformer)
    fitted = (vars(transformer).get(name) for name in _AS_FITTED)
    if any(getattr(each, "dtype", each) == np.float32 for each in fitted):
        program.note_fp32(x)
    return _READERS[type(transformer)](program, transformer, x)


def unknown(part: Any) -> StallingError:
    name = f"{type(part).__module__.partition('._')[0]}.{type(part).__qualname__}"
    return unsupported(f"a {name}", "Use the steps and estimators that docs/tables.md lists")


def apply_function(program: Program, function: Any, x: Features) -> Features:
    """Adds a function that the user gave to a FunctionTransformer or a TransformedTargetRegressor."""
    if function in _UNCHANGING:
        return x
    name = getattr(function, "__name__", type(function).__name__)
    if not (isinstance(function, np.ufunc) and function.nin == 1 and getattr(np, name, None) is function):
        raise unsupported(
            f"the function {name}", "Use a function of numpy such as np.log1p, or compute it in the client"
        )
    return program.apply(name, x, fp32=all_fp32(x))


@_reads(pipeline.Pipeline)
def _pipeline(program: Program, model: Any, x: Features) -> Features:
    for _, step in model.steps:
        x = transform(program, step, x)
    return x


@_reads(frozen.FrozenEstimator)
def _frozen(program: Program, model: Any, x: Features) -> Features:
    return transform(program, model.estimator, x)


@_reads(compose.ColumnTransformer)
def _by_columns(program: Program, model: Any, x: Features) -> Features:
    chosen = model._transformer_to_input_indices
    parts = [(name, part, [x[index] for index in chosen[name]]) for name, part, _ in model.transformers_]
    return _stored(_side_by_side(program, model, parts), sparse=model.sparse_output_)


@_reads(pipeline.FeatureUnion)
def _union(program: Program, model: Any, x: Features) -> Features:
    joined = _side_by_side(program, model, [(name, part, x) for name, part in model.transformer_list])
    return _stored(joined, sparse=any(each.is_sparse for each in joined))


def _side_by_side(program: Program, model: Any, parts: Sequence[tuple[str, Any, Features]]) -> Features:
    joined = []
    for name, part, x in parts:
        made, weight = transform(program, part, x), (model.transformer_weights or {}).get(name)
        joined += made if weight is None else _in_turn(program, made, multiply=weight)
    return joined


def _stored(x: Features, *, sparse: bool) -> Features:
    return [replace(each, is_sparse=bool(sparse)) for each in x]


@_reads(preprocessing.FunctionTransformer)
def _function(program: Program, model: Any, x: Features) -> Features:
    if model.kw_args:
        raise unsupported("a FunctionTransformer with kw_args")
    if model.validate:
        program.require_finite(x)
    return apply_function(program, model.func, x)


@_reads(
    feature_selection.SelectKBest,
    feature_selection.SelectPercentile,
    feature_selection.SelectFromModel,
    feature_selection.VarianceThreshold,
    feature_selection.RFE,
    feature_selection.RFECV,
    feature_selection.SequentialFeatureSelector,
)
def _selector(program: Program, model: Any, x: Features) -> Features:
    program.add("identity", x)  # the library reads the columns that it drops too
    if not model.__sklearn_tags__().input_tags.allow_nan:
        program.require_finite(x)
    return [x[index] for index in model.get_support(indices=True)]


def _in_turn(program: Program, x: Features, **operands: Any) -> Features:
    """Applies numpy's functions in the order of the arguments, and leaves out those whose operand is None."""
    fp32 = all_fp32(x)
    for name, operand in operands.items():
        x = x if operand is None else program.apply(name, x, operand, fp32=fp32)
    return x


def _mark(x: Features, *landmarks: Any) -> None:
    """Notes values that are typical of each feature, if it is still in its column's own unit."""
    for feature, *values in zip(x, *landmarks, strict=True):
        if feature.is_raw and feature.column:
            feature.column.landmarks += [float(each) for each in np.ravel(values) if np.isfinite(each)]


def _scaled(program: Program, x: Features, centre: Any, scale: Any) -> Features:
    program.require_finite(x, allow_gaps=True)
    middle, spread = np.zeros(len(x)) if centre is None else centre, 1 if scale is None else scale
    _mark(x, middle - spread, middle + spread)
    if scale is not None and x[0].is_sparse:
        return _in_turn(program, x, multiply=1 / scale)
    return _in_turn(program, x, subtract=centre, divide=scale)


@_reads(preprocessing.StandardScaler)
def _standard(program: Program, model: Any, x: Features) -> Features:
    kind = np.float32 if all_fp32(x) and not x[0].is_sparse else np.float64
    centre = model.mean_.astype(kind) if model.with_mean else None
    scaled = _scaled(program, x, centre, model.scale_.astype(kind) if model.with_std else None)
    if model.with_std and not (all_fp32(x) or x[0].is_sparse):
        program.scalings.append(
            Scaling(x, scaled, np.zeros(len(x)) if centre is None else centre, model.scale_)
        )
    return scaled


@_reads(preprocessing.RobustScaler)
def _robust(program: Program, model: Any, x: Features) -> Features:
    return _scaled(program, x, model.center_, model.scale_)


@_reads(preprocessing.MaxAbsScaler)
def _max_abs(program: Program, model: Any, x: Features) -> Features:
    x = _scaled(program, x, None, model.scale_)
    return _in_turn(program, x, maximum=-1.0, minimum=1.0) if getattr(model, "clip", False) else x


@_reads(preprocessing.MinMaxScaler)
def _min_max(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x, allow_gaps=True)
    _mark(x, model.data_min_, model.data_max_)
    low, high = model.feature_range if model.clip else (None, None)
    return _in_turn(program, x, multiply=model.scale_, add=model.min_, maximum=low, minimum=high)


@_reads(preprocessing.Normalizer)
def _normaliser(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x)
    order = {"l1": 1, "l2": 2, "max": np.inf}[model.norm]
    return _untraced(program.add("normalise", x, fp32=all_fp32(x), order=order))


def _untraced(x: Features) -> Features:
    """Marks features whose last bit may differ from the library's, so that the proof puts no row on a threshold."""
    return [replace(each, column=None) for each in x]


@_reads(preprocessing.QuantileTransformer)
def _quantiles(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x, allow_gaps=True)
    _mark(x, model.quantiles_.T)
    options = {"ranks": model.references_, "normal": model.output_distribution == "normal"}
    made = [
        program.add("quantile", [feature], fp32=all_fp32(x), quantiles=quantiles, **options)[0]
        for feature, quantiles in zip(x, model.quantiles_.T, strict=True)
    ]
    return _untraced(made) if options["normal"] else made


@_reads(preprocessing.Binarizer)
def _binariser(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x)
    _mark(x, [model.threshold] * len(x))
    return _in_turn(program, x, greater=np.float32(model.threshold) if all_fp32(x) else model.threshold)


@_reads(preprocessing.PowerTransformer)
def _power(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x, allow_gaps=True)
    if model.method == "box-cox":
        program.reject("is not positive, as the model requires", "ufunc", x, name="less_equal", operand=0)
        _mark(x, [1] * len(x), [100] * len(x))
        powers = np.where(model.lambdas_ == 0, 1e-100, model.lambdas_)
        x = _in_turn(program, apply_function(program, np.log, x), multiply=powers)
        x = _untraced(_in_turn(program, apply_function(program, np.expm1, x), divide=powers))
    else:
        x = program.add("yeo_johnson", x, fp32=all_fp32(x), power=model.lambdas_[:, None])
    return _standard(program, model._scaler, x) if model.standardize else x


@_reads(preprocessing.KBinsDiscretizer)
def _bins(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x)
    _mark(x, model.bin_edges_)
    made = []
    for feature, edges in zip(x, model.bin_edges_, strict=True):
        found = program.add("bin_of", [feature], fp32=model.dtype == np.float32, edges=edges[1:-1])
        count = len(edges) - 1
        made += found if model.encode == "ordinal" else program.add("one_hot", found, count, count=count)
    return _stored(made, sparse=model.encode == "onehot")


@_reads(preprocessing.PolynomialFeatures)
def _polynomial(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x)
    factors = np.full((len(model.powers_), model.powers_.sum(axis=1).max()), -1)
    for row, powers in zip(factors, model.powers_, strict=True):
        row[: powers.sum()] = np.repeat(np.arange(len(x)), powers)[::-1]
    made = program.add("products", x, len(factors), fp32=all_fp32(x), factors=factors)
    return _stored(made, sparse=x[0].is_sparse)


@_reads(decomposition.PCA, decomposition.IncrementalPCA, decomposition.TruncatedSVD)
def _projection(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x)
    shift = model.components_ @ model.mean_ if hasattr(model, "mean_") else 0.0
    fp32 = all_fp32(x) and model.components_.dtype == np.float32
    made = _untraced(_stored(program.linear(x, model.components_, -shift, fp32=fp32), sparse=False))
    if getattr(model, "whiten", False):
        scale = np.sqrt(model.explained_variance_)
        return _in_turn(program, made, divide=np.maximum(scale, np.finfo(scale.dtype).eps))
    return made


def _codes(x: Features, values: Sequence[Any]) -> Any:
    pairs = zip(x, values, strict=True)
    return np.array([[each.column.code_of(value) if each.column else value] for each, value in pairs], float)


def _gaps(program: Program, model: Any, x: Features) -> Any:
    """Gives the value that an imputer takes for a gap, for each feature."""
    program.require_finite(
        x, allow_gaps=is_gap(model.missing_values) or isinstance(model.missing_values, str)
    )
    gaps = _codes(x, [model.missing_values] * len(x))
    for feature, gap in zip(x, gaps, strict=True):
        if not (feature.is_raw and (column := feature.column)):
            continue
        column.is_used = column.expects_gaps = True
        if model.missing_values is None:
            program.note_none_as_gap(column)
        elif isinstance(model.missing_values, str):
            column.categories[model.missing_values] = None
        elif not is_gap(model.missing_values):
            column.landmarks.append(model.missing_values)
        elif column.gap is None and model.missing_values is not pd.NA:
            gap[:] = np.inf  # which no row has: an imputer of NaN leaves None as it is
    return gaps


@_reads(impute.SimpleImputer)
def _imputer(program: Program, model: Any, x: Features) -> Features:
    gaps, fills = _gaps(program, model, x), model.statistics_
    kept = [index for index, fill in enumerate(fills) if model.keep_empty_features or not is_gap(fill)]
    chosen = [x[index] for index in kept]
    fills = _codes(chosen, fills[kept].astype(model._fill_dtype))
    filled = program.add_for_any("substitute", chosen, fp32=all_fp32(x), value=gaps[kept], by=fills)
    made = [replace(new, is_raw=old.is_raw) for new, old in zip(filled, chosen, strict=True)]
    return made + (transform(program, model.indicator_, x) if model.add_indicator else [])


@_reads(impute.MissingIndicator)
def _indicator(program: Program, model: Any, x: Features) -> Features:
    gaps, marked = _gaps(program, model, x), model.features_
    if model.error_on_new and (others := sorted(set(range(len(x))) - set(marked))):
        program.reject(_NEW_GAP, "equals", [x[index] for index in others], value=gaps[others])
    found = program.add_for_any(
        "equals", [x[index] for index in marked], fp32=all_fp32(x), value=gaps[marked]
    )
    return _untraced(found)


@_reads(IterativeImputer)
def _iterative(program: Program, model: Any, x: Features) -> Features:
    if model.sample_posterior or model.estimator is not None or not is_gap(model.missing_values):
        raise unsupported("an IterativeImputer with sample_posterior, an estimator or missing_values")
    filled, statistics = transform(program, model.initial_imputer_, x), model.initial_imputer_.statistics_
    given = [
        each
        for each, fill in zip(x, statistics, strict=True)
        if model.keep_empty_features or not is_gap(fill)
    ]
    for index, others, regressor in model.imputation_sequence_:
        guess = program.linear([filled[at] for at in others], regressor.coef_, regressor.intercept_)
        guess = _in_turn(program, guess, maximum=model._min_value[index], minimum=model._max_value[index])
        (made,) = program.add("first_known", [given[index], *guess], 1, fp32=all_fp32(x))
        filled[index] = replace(made, column=given[index].column)
    return filled + (transform(program, model.indicator_, x) if model.add_indicator else [])


@_reads(preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
def _encoder(program: Program, model: Any, x: Features) -> Features:
    """Tabulates an encoder by having it encode each category, so that all of its options are followed."""
    program.require_finite(x, allow_gaps=True)
    is_one_hot = type(model) is preprocessing.OneHotEncoder
    widths = model._n_features_outs if is_one_hot else [len(model.get_feature_names_out()) // len(x)] * len(x)
    made = []
    for index, (feature, start, width) in enumerate(zip(x, np.cumsum([0, *widths]), widths, strict=False)):
        found, table = _tabulate(program, model, index, feature, slice(start, start + width))
        if is_one_hot:
            hot = np.where(table.sum(axis=1) > 0, table @ np.arange(width), -1)
            made += program.add("one_hot", program.add("take", found, table=hot[:, None]), width, count=width)
        else:
            made += program.add("take", found, width, table=table.toarray())
    narrow = np.can_cast(getattr(model, "dtype", np.float64), np.float32)
    return _stored(
        [replace(each, is_fp32=narrow) for each in made], sparse=is_one_hot and model.sparse_output
    )


def _tabulate(
    program: Program, model: Any, index: int, feature: Feature, outputs: slice
) -> tuple[Features, Any]:
    """Gives a feature's position among its categories, and a sparse table of what the encoder makes of each."""
    categories = model.categories_[index]
    known = [each for each in categories if not is_gap(each)]
    gap = next((each for each in categories[::-1] if is_gap(each)), np.nan)
    if feature.is_raw and feature.column:
        feature.column.expects_gaps |= len(known) < len(categories)
        if gap is None:
            program.note_none_as_gap(feature.column)
    found, order = program.look_up(feature, known)
    is_numeric = categories.dtype.kind in "biuf"

    def encoded(values: Sequence[Any]) -> Any:
        table = pd.DataFrame(
            {at: np.repeat(each[:1], len(values)) for at, each in enumerate(model.categories_)}
        )
        table[index] = pd.Series(values, dtype=float if is_numeric else object)
        table.columns = getattr(model, "feature_names_in_", table.columns)
        result = model.transform(table)
        return scipy.sparse.csr_array(result if scipy.sparse.issparse(result) else np.asarray(result))[
            :, outputs
        ]

    rows = [encoded([known[at] for at in order])] if known else []
    numbers = [each for each in known if not isinstance(each, str)]
    for position, value in enumerate((gap, float(max(numbers)) * 2 + 0.5 if numbers else UNSEEN), len(known)):
        try:
            rows.append(encoded([value]))
        except (TypeError, ValueError):
            rows.append(scipy.sparse.csr_array((1, outputs.stop - outputs.start)))
            if position == len(known):
                program.reject(_NEW_GAP, "equals", found, value=position)
            else:
                program.reject_unseen(found, len(known))
    return found, scipy.sparse.vstack(rows).astype(np.float64)

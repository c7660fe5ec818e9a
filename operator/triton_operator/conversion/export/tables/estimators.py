"""Reads scikit-learn's classifiers and regressors, among them those that hold other estimators."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import xgboost
from sklearn import (
    calibration,
    compose,
    discriminant_analysis,
    dummy,
    ensemble,
    frozen,
    linear_model,
    model_selection,
    multiclass,
    multioutput,
    naive_bayes,
    neural_network,
    pipeline,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import is_classifier

from triton_operator.conversion.export.tables import lightgbm_model, xgboost_model
from triton_operator.conversion.export.tables.program import Features, Prediction, Program, unsupported
from triton_operator.conversion.export.tables.readers import Readers
from triton_operator.conversion.export.tables.transformers import apply_function, transform, unknown
from triton_operator.conversion.export.tables.trees import Tree, add_trees, bits_of

_READERS = Readers[Prediction]()
_reads = _READERS.register


def predict(program: Program, model: Any, x: Features) -> Prediction:
    """Adds the steps of a fitted estimator of any of the three libraries."""
    library = type(model).__module__.partition(".")[0]
    if library == "xgboost" and isinstance(model, xgboost.Booster | xgboost.XGBModel):
        return xgboost_model.read(program, model, x)
    if library == "lightgbm" and isinstance(model, lightgbm_model.Booster | lightgbm_model.Estimator):
        return lightgbm_model.read(program, model, x)
    if type(model) not in _READERS:
        raise unknown(model)
    if is_classifier(model) and (isinstance(model.classes_, list) or np.ndim(model.classes_) > 1):
        raise unsupported("several labels for each row", "Train one model for each label")
    return _READERS[type(model)](program, model, x)


def chosen_class(program: Program, prediction: Prediction) -> Features:
    return prediction.choice or program.add("argmax", prediction.values, 1)


def _classes(model: Any) -> Any:
    return model.classes_ if is_classifier(model) else None


def _from_logits(program: Program, model: Any, logits: Features) -> Prediction:
    is_binary = len(logits) == 1
    scores = (
        program.both_classes(program.add("sigmoid", logits)) if is_binary else program.add("softmax", logits)
    )
    return Prediction(scores, model.classes_, logits)


def _from_decision(program: Program, model: Any, decision: Features) -> Prediction:
    """Describes a classifier that has no probabilities. With two classes, the first gets the negative score."""
    scores = program.linear(decision, [[-1], [1]]) if len(decision) == 1 else decision
    return Prediction(scores, model.classes_, decision, are_probabilities=False)


def _one_against_rest(program: Program, each_class: Features) -> Features:
    return program.both_classes(each_class) if len(each_class) == 1 else program.add("shares", each_class)


def _mean(program: Program, parts: Sequence[Features], weights: Any = None) -> Features:
    weights = np.ones(len(parts)) if weights is None else np.asarray(weights, float)
    total = program.linear([each for part in parts for each in part], np.kron(weights, np.eye(len(parts[0]))))
    return program.apply("divide", total, weights.sum())


def _linked(program: Program, link: Any, raw: Features) -> Features:
    return program.apply("exp", raw) if type(link).__name__ == "LogLink" else raw


# Trees


def _as_trees_see(program: Program, model: Any, x: Features) -> Features:
    """Rounds the features to FP32. The thresholds stay in FP64."""
    allow_gaps = model.__sklearn_tags__().input_tags.allow_nan and not x[0].is_sparse
    x = program.add("identity", x, fp32=True)
    program.require_finite(x, allow_gaps=allow_gaps)
    return x


def _tree(model: Any, weight: float = 1) -> Tree:
    nodes = model.tree_
    values = nodes.value.reshape(nodes.node_count, -1) * weight
    return Tree(
        nodes.children_left,
        nodes.children_right,
        nodes.feature,
        nodes.threshold,
        nodes.missing_go_to_left,
        values,
    )


@_reads(
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    tree.ExtraTreeClassifier,
    tree.ExtraTreeRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
def _forest(program: Program, model: Any, x: Features) -> Prediction:
    members = getattr(model, "estimators_", [model])
    sums = add_trees(program, _as_trees_see(program, members[0], x), [list(map(_tree, members))])
    return Prediction(program.apply("divide", sums, len(members)), _classes(model))


@_reads(ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
def _boosting(program: Program, model: Any, x: Features) -> Prediction:
    if model.init not in (None, "zero"):
        raise unsupported("an estimator as its init")
    groups = [[_tree(each, model.learning_rate) for each in group] for group in model.estimators_.T]
    base = model._raw_predict_init(np.zeros((1, len(x))))
    raw = add_trees(program, _as_trees_see(program, model, x), groups, base)
    if not is_classifier(model):
        return Prediction(raw)
    logits = program.apply("multiply", raw, 2.0) if model.loss == "exponential" else raw
    choice = program.apply("greater_equal", raw, 0) if len(raw) == 1 else None
    return replace(_from_logits(program, model, logits), decision=raw, choice=choice)


@_reads(ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
def _histogram_boosting(program: Program, model: Any, x: Features) -> Prediction:
    if model._preprocessor is not None:  # it encodes the categorical features, and moves them to the front
        chosen = list(zip(x, model.is_categorical_, strict=True))
        encoder = model._preprocessor.named_transformers_["encoder"]
        x = transform(program, encoder, [each for each, is_category in chosen if is_category])
        x += [each for each, is_category in chosen if not is_category]
    groups = [list(map(_histogram_tree, group)) for group in zip(*model._predictors, strict=True)]
    raw = add_trees(program, x, groups, model._baseline_prediction)
    if is_classifier(model):
        return _from_logits(program, model, raw)
    return Prediction(_linked(program, model._loss.link, raw))


def _histogram_tree(predictor: Any) -> Tree:
    nodes = predictor.nodes
    return Tree(
        np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        nodes["right"].astype(np.int64),
        nodes["feature_idx"],
        nodes["num_threshold"],
        nodes["missing_go_to_left"],
        nodes["value"],
        {
            int(node): bits_of(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            for node in np.flatnonzero(nodes["is_categorical"])
        },
    )


@_reads(ensemble.AdaBoostClassifier)
def _adaboost(program: Program, model: Any, x: Features) -> Prediction:
    if getattr(model, "algorithm", "") == "SAMME.R":
        raise unsupported("the algorithm SAMME.R", "Train it with scikit-learn 1.6 or later")
    program.require_finite(x)
    count, members = len(model.classes_), model.estimators_
    votes = [_vote(program, predict(program, each, x), count) for each in members]
    share = _mean(program, votes, model.estimator_weights_[: len(members)])
    # A vote counts 1 for its class, and -1 / (count - 1) for each other class.
    decision = program.linear(share, np.eye(count) * count / (count - 1), -1 / (count - 1))
    scores = program.add("softmax", program.apply("divide", decision, count - 1))
    return Prediction(scores, model.classes_, program.linear(decision, [-1, 1]) if count == 2 else decision)


def _vote(program: Program, prediction: Prediction, count: int) -> Features:
    return program.add("one_hot", chosen_class(program, prediction), count, count=count)


# Linear models, kernels and networks


def _decision(program: Program, model: Any, x: Features) -> Features:
    program.require_finite(x)
    weights = model.coef_.toarray() if hasattr(model.coef_, "toarray") else model.coef_
    return program.linear(x, weights, model.intercept_)


@_reads(
    *(
        getattr(linear_model, name)
        for name in (
            "ARDRegression", "BayesianRidge", "ElasticNet", "ElasticNetCV", "GammaRegressor", "HuberRegressor",
            "Lars", "LarsCV", "Lasso", "LassoCV", "LassoLars", "LassoLarsCV", "LinearRegression", "MultiTaskElasticNet",
            "MultiTaskLasso", "PoissonRegressor", "QuantileRegressor", "Ridge", "RidgeCV", "SGDRegressor",
            "TheilSenRegressor", "TweedieRegressor",
        )
    ),
    svm.LinearSVR,
)  # fmt: skip
def _linear_regressor(program: Program, model: Any, x: Features) -> Prediction:
    link = getattr(getattr(model, "_base_loss", None), "link", None)
    return Prediction(_linked(program, link, _decision(program, model, x)))


@_reads(
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
    discriminant_analysis.LinearDiscriminantAnalysis,
)
def _logistic(program: Program, model: Any, x: Features) -> Prediction:
    # Earlier versions had other formulas, and this version loads such a model and applies its own.
    scheme, is_binary = getattr(model, "multi_class", None), len(model.classes_) == 2
    if scheme == "multinomial" if is_binary else scheme == "ovr" or model.solver == "liblinear":
        raise unsupported(
            "a multi_class or a solver that scikit-learn has dropped", "Train it with the defaults"
        )
    return _from_logits(program, model, _decision(program, model, x))


@_reads(
    linear_model.SGDClassifier,
    linear_model.RidgeClassifier,
    linear_model.RidgeClassifierCV,
    linear_model.Perceptron,
    svm.LinearSVC,
)
def _linear_classifier(program: Program, model: Any, x: Features) -> Prediction:
    decision = _decision(program, model, x)
    plain = _from_decision(program, model, decision)
    if not hasattr(model, "predict_proba"):
        return plain
    if model.loss == "log_loss":
        each_class = program.add("sigmoid", decision)
    else:
        clipped = program.apply("minimum", program.apply("maximum", decision, -1), 1)
        each_class = program.apply("divide", program.apply("add", clipped, 1), 2)
    return Prediction(
        _one_against_rest(program, each_class), model.classes_, decision, chosen_class(program, plain)
    )


@_reads(svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR)
def _kernel_machine(program: Program, model: Any, x: Features) -> Prediction:
    program.require_finite(x)
    points, weights = (
        each.toarray() if hasattr(each, "toarray") else each
        for each in (model.support_vectors_, model.dual_coef_)
    )
    if model.kernel == "rbf":
        distances = program.add("squared_distances", x, len(points), points=points)
        kernel = program.apply("exp", program.apply("multiply", distances, -model._gamma))
    elif model.kernel == "linear":
        kernel = program.linear(x, points)
    elif model.kernel == "poly":
        kernel = program.apply("power", program.linear(x, points * model._gamma, model.coef0), model.degree)
    else:
        raise unsupported(f"the kernel {model.kernel}", "Use rbf, linear or poly")
    if len(weights) > 1:
        return _by_pairs(program, model, kernel, weights)
    decision = program.linear(kernel, weights, model.intercept_)
    if not is_classifier(model):
        return Prediction(decision)
    plain = _from_decision(program, model, decision)
    return _with_probabilities(program, model, plain, plain.values[:1])


def _with_probabilities(program: Program, model: Any, plain: Prediction, margins: Features) -> Prediction:
    """Adds the scores of an SVC with probability=True, from each pair's margin. They have no say in the label."""
    if not hasattr(model, "predict_proba"):
        return plain
    by_pair = program.add("sigmoid", program.linear(margins, np.diag(-model._probA), -model._probB))
    count = len(model.classes_)
    scores = program.add("couple_pairs", by_pair, count, count=count)
    return Prediction(scores, model.classes_, plain.decision, chosen_class(program, plain))


def _by_pairs(program: Program, model: Any, kernel: Features, weights: Any) -> Prediction:
    """Describes an SVC of several classes. Each pair of classes has a vote, whose margin adds less than a third."""
    if model.decision_function_shape != "ovr":
        raise unsupported("decision_function_shape='ovo', and so no score for each class")
    count = len(model.classes_)
    owner, pairs = np.repeat(np.arange(count), model.n_support_), list(combinations(range(count), 2))
    by_pair = [
        weights[second - 1] * (owner == first) + weights[first] * (owner == second) for first, second in pairs
    ]
    margins = program.linear(kernel, by_pair, model.intercept_)
    signs = np.array(
        [[(each == first) - (each == second) for first, second in pairs] for each in range(count)]
    )
    votes = program.linear(program.apply("greater", margins, 0), signs, np.arange(count))
    sums = program.add("softsign", program.linear(margins, signs))
    scores = program.linear([*votes, *sums], np.hstack([np.eye(count), np.eye(count) / 3]))
    choice = None if model.break_ties else program.add("argmax", votes, 1)
    plain = replace(_from_decision(program, model, scores), choice=choice)
    return _with_probabilities(program, model, plain, margins)


@_reads(naive_bayes.GaussianNB)
def _gaussian_bayes(program: Program, model: Any, x: Features) -> Prediction:
    program.require_finite(x)
    logits = []
    for prior, mean, variance in zip(model.class_prior_, model.theta_, model.var_, strict=True):
        squares = program.apply("square", program.apply("subtract", x, mean))
        logits += program.linear(
            squares, -0.5 / variance, np.log(prior) - np.log(2 * np.pi * variance).sum() / 2
        )
    return Prediction(program.add("softmax", logits), model.classes_)


@_reads(neural_network.MLPClassifier, neural_network.MLPRegressor)
def _perceptron(program: Program, model: Any, x: Features) -> Prediction:
    program.require_finite(x)
    activations = [model.activation] * (len(model.coefs_) - 1) + [model.out_activation_]
    for weights, bias, activation in zip(model.coefs_, model.intercepts_, activations, strict=True):
        x = program.linear(x, weights.T, bias)
        if activation == "relu":
            x = program.apply("maximum", x, 0)
        elif activation in ("tanh", "exp"):
            x = program.apply(activation, x)
        else:
            x = program.add(activation.replace("logistic", "sigmoid"), x)
    return Prediction(program.both_classes(x) if is_classifier(model) and len(x) == 1 else x, _classes(model))


@_reads(dummy.DummyClassifier, dummy.DummyRegressor)
def _constant(program: Program, model: Any, x: Features) -> Prediction:
    answer = np.ravel((model.predict_proba if is_classifier(model) else model.predict)([[0]]))
    program.add_for_any("identity", x)  # so that a real model can replace it without breaking its clients
    return Prediction(program.add_for_any("take", x[:1], len(answer), table=answer[None]), _classes(model))


# Estimators that hold others


@_reads(pipeline.Pipeline)
def _pipeline(program: Program, model: Any, x: Features) -> Prediction:
    for _, step in model.steps[:-1]:
        x = transform(program, step, x)
    return predict(program, model.steps[-1][1], x)


@_reads(model_selection.GridSearchCV, model_selection.RandomizedSearchCV)
def _search(program: Program, model: Any, x: Features) -> Prediction:
    return predict(program, model.best_estimator_, x)


@_reads(frozen.FrozenEstimator)
def _frozen(program: Program, model: Any, x: Features) -> Prediction:
    return predict(program, model.estimator, x)


def _response(prediction: Prediction, method: str) -> Features:
    """Gives what scikit-learn's ensembles take from a member's method. Of two probabilities, that is the second."""
    if method == "decision_function" and prediction.decision:
        return prediction.decision
    is_binary = prediction.classes is not None and len(prediction.classes) == 2
    return prediction.values[1:] if is_binary else prediction.values


@_reads(model_selection.FixedThresholdClassifier, model_selection.TunedThresholdClassifierCV)
def _thresholded(program: Program, model: Any, x: Features) -> Prediction:
    inner = predict(program, getattr(model, "estimator_", model.estimator), x)
    by_decision = model.response_method == "decision_function" or not inner.are_probabilities
    if hasattr(model, "best_threshold_"):
        threshold, positive = model.best_threshold_, model._curve_scorer._get_pos_label()
    else:
        threshold = (0.0 if by_decision else 0.5) if model.threshold == "auto" else model.threshold
        positive = model.pos_label
    index = 1 if positive is None else list(model.classes_).index(positive)
    scores = _from_decision(program, model, inner.decision or []).values if by_decision else inner.values
    choice = program.apply("greater_equal" if index else "less", [scores[index]], threshold)
    return replace(inner, choice=choice)


@_reads(calibration.CalibratedClassifierCV)
def _calibrated(program: Program, model: Any, x: Features) -> Prediction:
    if model.method not in ("sigmoid", "isotonic"):
        raise unsupported(f"the calibration method {model.method}", "Use sigmoid or isotonic")
    folds = []
    for fold in model.calibrated_classifiers_:
        raw, each_class = _response(predict(program, fold.estimator, x), "decision_function"), []
        for feature, curve in zip(raw, fold.calibrators, strict=True):
            if model.method == "sigmoid":
                each_class += program.add("sigmoid", program.linear([feature], -curve.a_, -curve.b_))
            else:
                points, values = curve.X_thresholds_, curve.y_thresholds_
                fp32 = points.dtype == np.float32
                each_class += program.add("interpolate", [feature], fp32=fp32, points=points, values=values)
        folds.append(_one_against_rest(program, each_class))
    # Such a model was calibrated on probabilities, and would now be given raw scores.
    if "LightGBM" in program.saved_by:
        raise unsupported(
            "a calibration of LightGBM 4.6 or earlier", f"Train it with {lightgbm_model.VERSION}"
        )
    return Prediction(_mean(program, folds), model.classes_)


@_reads(ensemble.VotingClassifier, ensemble.VotingRegressor)
def _voting(program: Program, model: Any, x: Features) -> Prediction:
    if getattr(model, "voting", "soft") == "hard":
        raise unsupported("voting='hard', and so no scores", "Use voting='soft'")
    parts = [predict(program, each, x).values for each in model.estimators_]
    return Prediction(_mean(program, parts, model._weights_not_none), _classes(model))


@_reads(ensemble.BaggingClassifier, ensemble.BaggingRegressor)
def _bagging(program: Program, model: Any, x: Features) -> Prediction:
    parts = []
    for member, chosen in zip(model.estimators_, model.estimators_features_, strict=True):
        each = predict(program, member, [x[index] for index in chosen])
        if each.classes is None:
            parts.append(each.values)
        else:  # a member's sample may lack a class
            scores = each.values if each.are_probabilities else _vote(program, each, len(each.classes))
            parts.append(
                program.linear(scores, np.eye(len(model.classes_))[:, np.asarray(each.classes, int)])
            )
    return Prediction(_mean(program, parts), _classes(model))


@_reads(ensemble.StackingClassifier, ensemble.StackingRegressor)
def _stacking(program: Program, model: Any, x: Features) -> Prediction:
    made = []
    for member, method in zip(model.estimators_, model.stack_method_, strict=True):
        each = predict(program, member, x)
        votes = method == "predict" and each.classes is not None
        made += chosen_class(program, each) if votes else _response(each, method)
    if model.passthrough:
        made = [replace(each, is_sparse=x[0].is_sparse) for each in (*made, *x)]
    return replace(predict(program, model.final_estimator_, made), classes=_classes(model))


@_reads(multiclass.OneVsRestClassifier)
def _one_vs_rest(program: Program, model: Any, x: Features) -> Prediction:
    if model.multilabel_:
        raise unsupported("several labels for each row", "Train one model for each label")
    members = [predict(program, each, x) for each in model.estimators_]
    responses = [_response(each, "decision_function")[0] for each in members]
    if not members[0].are_probabilities:
        return _from_decision(program, model, responses)
    scores = _one_against_rest(program, [each.values[1] for each in members])
    choice = program.add("argmax", responses, 1) if len(members) > 1 else None
    return Prediction(scores, model.classes_, responses if members[0].decision else None, choice)


@_reads(multioutput.MultiOutputRegressor)
def _several_outputs(program: Program, model: Any, x: Features) -> Prediction:
    return Prediction([predict(program, each, x).values[0] for each in model.estimators_])


@_reads(compose.TransformedTargetRegressor)
def _transformed_target(program: Program, model: Any, x: Features) -> Prediction:
    values, back = predict(program, model.regressor_, x).values, model.transformer_
    if type(back) is preprocessing.FunctionTransformer and not back.inv_kw_args:
        return Prediction(apply_function(program, back.inverse_func, values))
    if type(back) is not preprocessing.StandardScaler:
        raise unsupported(
            f"a {type(back).__name__} for its target", "Use func and inverse_func, or a StandardScaler"
        )
    values = program.apply("multiply", values, back.scale_) if back.with_std else values
    return Prediction(program.apply("add", values, back.mean_) if back.with_mean else values)

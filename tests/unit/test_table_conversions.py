"""A converted tabular model answers as its library does, or is refused. These tests need no sandbox and no server."""

import json
from dataclasses import replace

import lightgbm
import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
import sklearn.base
import xgboost
from mlflow.models import infer_signature
from sklearn import (
    calibration,
    compose,
    decomposition,
    dummy,
    ensemble,
    feature_selection,
    linear_model,
    model_selection,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    svm,
)
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.impute._iterative import IterativeImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union

from dev.tables import NUMBERS, payments, tensors_of, with_categories
from tests.support.tables import TARGETS, TRAIN, assert_answers_as, lgb, pickled, prepared, xgb
from triton_operator.api.spec import Spec
from triton_operator.conversion.detect.choice import recipes_for
from triton_operator.conversion.export import table as converter
from triton_operator.conversion.export.tables import xgboost_model
from triton_operator.conversion.export.tables.program import Program
from triton_operator.conversion.runtime.tables.table_model import TableModel
from triton_operator.errors import StallingError
from triton_operator.limits import Limits
from triton_operator.repository.tree import SourceTree

pytestmark = pytest.mark.filterwarnings("ignore")

UNSEEN = pd.concat([payments(1000, seed=1)[0], TRAIN], ignore_index=True)  # XGBoost splits at values of TRAIN
VIEWS = {
    "texts": lambda table: table,
    "categories": with_categories,
    "ordered": lambda table: with_categories(table).assign(
        country=lambda each: each["country"].cat.as_ordered()
    ),
    "gaps": lambda table: table[NUMBERS],
    "numbers": lambda table: table[NUMBERS].fillna(1),
    "small": lambda table: table[["amount", "age", "balance"]].fillna(1),
    "array": lambda table: table[NUMBERS].to_numpy(),
}


class Converted:
    """Detects and converts the source in a folder, as the operator and its sandbox would."""

    def __init__(self, source, **spec):
        names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
        spec = Spec(source={"uri": "s3://b/k"}, **spec)
        (recipe,) = recipes_for(SourceTree(source, dict.fromkeys(names)), spec, Limits())
        (out := source.with_name(f"{source.name}-converted")).mkdir(exist_ok=True)
        self.proven = converter.load(recipe, source, 1).convert(out)
        self.notes, self.model = " ".join(self.proven.notes), TableModel(out)
        self.inputs = json.loads((out / "table-model.json").read_text())["inputs"]
        self.types = {each["name"]: each["data_type"] for each in self.inputs if not each.get("optional")}

    def ask(self, table):
        request = {"features": table} if isinstance(table, np.ndarray) else tensors_of(table, self.types)
        (answer,) = self.model.answer([request])
        if isinstance(answer, ValueError):
            raise answer
        return answer


@pytest.fixture(autouse=True)
def _keep_the_process_as_it_is(monkeypatch):
    """The converter sets up its own process, which here is that of the tests."""
    monkeypatch.setattr(converter, "_suit_sandbox", lambda threads: None)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def converted(source, model, **spec):
    (source / "model.joblib").write_bytes(pickled(model))
    return Converted(source, **spec)


def fitted(view, target, model):
    return model.fit(VIEWS[view](TRAIN), TARGETS[target])


def forest():
    return ensemble.RandomForestClassifier(5, random_state=0)


def scaled(estimator):
    return make_pipeline(pre.StandardScaler(), estimator)


def only(transformer, columns, estimator):
    return make_pipeline(make_column_transformer((transformer, columns)), estimator)


def boosted(**options):
    return ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0, **options)


FILLED = SimpleImputer(strategy="constant", fill_value="none")
RARE = pre.OneHotEncoder(min_frequency=75, handle_unknown="infrequent_if_exist")
PANDAS = make_column_transformer((pre.StandardScaler(), NUMBERS), remainder="passthrough").set_output(
    transform="pandas"
)
LOG = {"func": np.log1p, "inverse_func": np.expm1}
MODELS = {
    "xgboost": ("categories", "binary", xgb()),
    "xgboost softmax": ("categories", "classes", xgb(objective="multi:softmax", num_parallel_tree=2)),
    "xgboost prices": ("categories", "price", xgb(True, n_estimators=100)),
    "xgboost dart": ("categories", "price", xgb(True, booster="dart", rate_drop=0.3)),
    "xgboost linear": ("small", "classes", xgb(booster="gblinear")),
    "xgboost tweedie": ("gaps", "positive", xgb(True, objective="reg:tweedie")),
    "xgboost zero as a gap": ("array", "two values", xgb(True, missing=0)),
    "xgboost on a sparse matrix": ("texts", "binary", prepared(xgb(), sparse_threshold=1)),
    "xgboost behind pandas": ("categories", "binary", make_pipeline(PANDAS, xgb())),
    "lightgbm": ("categories", "names", lgb()),
    "lightgbm ordered": ("ordered", "verdict", lgb()),
    "lightgbm one against all": ("categories", "classes", lgb(objective="multiclassova")),
    "lightgbm zero as a gap": ("categories", "binary", lgb(zero_as_missing=True)),
    "lightgbm without gaps": ("categories", "binary", lgb(use_missing=False)),
    "lightgbm forest": ("gaps", "binary", lgb(boosting_type="rf", subsample=0.6, subsample_freq=1)),
    "lightgbm square root": ("array", "price", lgb(True, reg_sqrt=True)),
    "lightgbm poisson": ("categories", "positive", lgb(True, objective="poisson")),
    "lightgbm of one leaf": ("gaps", "price", lgb(True, min_child_samples=1000)),
    "lightgbm on a sparse matrix": ("texts", "names", prepared(lgb(), sparse_threshold=1)),
    "forest": ("texts", "names", prepared(forest())),
    "forest with gaps": ("gaps", "verdict", forest()),
    "extra trees": ("array", "two values", ensemble.ExtraTreesRegressor(3, random_state=0)),
    "boosting": ("texts", "binary", prepared(boosted(), pre.MinMaxScaler(clip=True), pre.OneHotEncoder(drop="first"))),
    "boosting classes": ("texts", "names", prepared(boosted(), pre.RobustScaler(), pre.OrdinalEncoder())),
    "histograms": ("categories", "names", ensemble.HistGradientBoostingClassifier(max_iter=5)),
    "histograms poisson": ("gaps", "positive", ensemble.HistGradientBoostingRegressor(max_iter=5, loss="poisson")),
    "adaboost": ("numbers", "names", ensemble.AdaBoostClassifier(n_estimators=5, random_state=0)),
    "target encoder": ("texts", "names", prepared(LogisticRegression(), pre.MaxAbsScaler(), pre.TargetEncoder())),
    "rare categories": ("texts", "binary", only(RARE, ["country", "is_new"], LogisticRegression())),
    "named gap": ("texts", "binary", only(make_pipeline(FILLED, pre.OneHotEncoder()), ["country"], forest())),
    "logarithm": ("numbers", "binary", only(pre.FunctionTransformer(np.log1p), ["amount"], xgb())),
    "iterative imputer": ("gaps", "binary", make_pipeline(IterativeImputer(add_indicator=True), forest())),
    "yeo-johnson": ("small", "binary", make_pipeline(pre.PowerTransformer(), forest())),
    "box-cox": ("small", "binary", only(pre.PowerTransformer("box-cox"), ["amount"], LogisticRegression())),
    "quantiles": ("gaps", "binary", make_pipeline(pre.QuantileTransformer(output_distribution="normal"), forest())),
    "bins": ("numbers", "binary", make_pipeline(pre.KBinsDiscretizer(), LogisticRegression())),
    "polynomial": ("small", "price", make_pipeline(pre.Normalizer(), pre.PolynomialFeatures(3), Ridge())),
    "union": ("small", "price", make_pipeline(
        make_union(decomposition.PCA(2, whiten=True), feature_selection.VarianceThreshold(), pre.Binarizer()), Ridge()
    )),
    "linear on timestamps": ("numbers", "price", linear_model.LinearRegression()),
    "gamma": ("small", "positive", linear_model.GammaRegressor()),
    "sgd": ("small", "names", scaled(linear_model.SGDClassifier(loss="log_loss", random_state=0))),
    "no probabilities": ("small", "verdict", scaled(svm.LinearSVC())),
    "svc": ("numbers", "names", scaled(svm.SVC())),
    "svc probabilities": ("numbers", "names", scaled(svm.SVC(probability=True, random_state=0))),
    "svc of two classes": ("numbers", "verdict", scaled(svm.SVC(probability=True, random_state=0))),
    "svr": ("numbers", "positive", scaled(svm.SVR(kernel="poly"))),
    "bayes": ("numbers", "names", naive_bayes.GaussianNB()),
    "network": ("numbers", "names", scaled(neural_network.MLPClassifier((8,), max_iter=9, random_state=0))),
    "dummy": ("numbers", "names", dummy.DummyClassifier()),
    "search": ("small", "price", model_selection.GridSearchCV(Ridge(), {"alpha": [1, 2]}, cv=2)),
    "threshold": ("gaps", "verdict", model_selection.FixedThresholdClassifier(forest(), threshold=0.3)),
    "tuned": ("small", "binary", model_selection.TunedThresholdClassifierCV(scaled(LogisticRegression()), cv=2)),
    "sigmoid": ("categories", "names", calibration.CalibratedClassifierCV(lgb(), cv=2)),
    "isotonic": ("categories", "binary", calibration.CalibratedClassifierCV(xgb(), cv=2, method="isotonic")),
    "voting": ("gaps", "names", ensemble.VotingClassifier([("f", forest()), ("l", lgb())], voting="soft")),
    "bagging": ("numbers", "names", ensemble.BaggingClassifier(n_estimators=3, max_features=3, random_state=0)),
    "stacking": ("small", "names", ensemble.StackingClassifier([("f", forest()), ("s", svm.LinearSVC())], cv=2)),
    "one against the rest": ("small", "names", multiclass.OneVsRestClassifier(scaled(LogisticRegression()))),
    "several outputs": ("gaps", "two values", multioutput.MultiOutputRegressor(lgb(True))),
    "logarithmic target": ("gaps", "positive", compose.TransformedTargetRegressor(lgb(True), **LOG)),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_as_its_library_does(source, name):
    view, *_ = MODELS[name]
    model, table = fitted(*MODELS[name]), VIEWS[view](UNSEEN)
    assert_answers_as(model, table, converted(source, model).ask(table))


@pytest.mark.parametrize("model", [xgb(), lgb(), scaled(forest())], ids=["xgboost", "lightgbm", "sklearn"])
def test_every_timestamp_and_every_neighbour_of_a_value_gets_the_librarys_answer(source, model):
    fitted("numbers", "binary", model)
    numbers = VIEWS["numbers"](TRAIN).astype(float)
    narrow = numbers.astype(np.float32)
    seconds = numbers.sample(100_000, replace=True, random_state=0)
    seconds["paid at"] = np.arange(1_700_000_000, 1_700_100_000, dtype=float)
    around = [np.nextafter(each, end) for each in (numbers, narrow) for end in (-np.inf, np.inf)]
    table = pd.concat([seconds, narrow, *around]).astype(float)
    assert_answers_as(model, table, converted(source, model).ask(table))


def test_the_proof_finds_one_threshold_that_is_off_by_the_least_amount(source, monkeypatch):
    def nudged(saved):
        tree = read(saved)
        if saved["id"] == 7:
            node = np.flatnonzero(np.isin(tree.feature, [0, 3]) & (tree.left >= 0))[-1]
            tree.threshold[node] = np.nextafter(tree.threshold[node], np.float32(np.inf))
        return tree

    read = xgboost_model._tree
    monkeypatch.setattr(xgboost_model, "_tree", nudged)
    with pytest.raises(StallingError, match=r"is wrong: it answers .* for the row amount="):
        converted(source, fitted("gaps", "price", xgb(True)))


def test_the_proof_finds_a_scaler_that_computes_in_fp32(source, monkeypatch):
    inputs = Program.inputs
    monkeypatch.setattr(
        Program, "inputs", lambda self: [replace(each, is_fp32=True) for each in inputs(self)]
    )
    with pytest.raises(StallingError, match="is wrong"):
        converted(source, fitted("small", "binary", scaled(forest())))


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_xgboost_stops_early_as_an_estimator_and_not_as_a_booster(source, name):
    table, target = with_categories(TRAIN), TARGETS["binary"]
    model = xgb(n_estimators=99, early_stopping_rounds=5)
    model.fit(table[:300], target[:300], eval_set=[(table[300:], target[300:])], verbose=False)
    every_tree = model.get_booster().predict(xgboost.DMatrix(table, enable_categorical=True))
    assert np.abs(every_tree - model.predict_proba(table)[:, 1]).max() > 0.01

    model.save_model(source / name)
    assert_answers_as(model, table, Converted(source).ask(table))

    model.get_booster().save_model(source / name)
    served = Converted(source)
    np.testing.assert_allclose(served.ask(table)["scores"][:, 1], every_tree, atol=1e-5)
    assert f"save booster[:{model.best_iteration + 1}]" in served.notes


def test_lightgbm_stops_early_also_in_a_file_that_windows_wrote(source):
    table, target = with_categories(TRAIN), TARGETS["classes"]
    train = lightgbm.Dataset(table[:300], target[:300])
    booster = lightgbm.train(
        {
            "objective": "multiclass",
            "num_class": 3,
            "verbose": -1,
            "early_stopping_round": 5,
            "num_threads": 1,
        },
        train,
        valid_sets=[train.create_valid(table[300:], target[300:])],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.current_iteration()
    (source / "fraud.txt").write_text(booster.model_to_string(), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_allclose(Converted(source).ask(table)["scores"], booster.predict(table), atol=1e-5)


def test_an_unseen_category_is_a_gap_for_lightgbm_and_an_error_for_xgboost(source):
    table = TRAIN[:50].assign(country="CA", shop=6).astype({"country": "category", "shop": "category"})
    model = fitted("categories", "binary", lgb())
    assert_answers_as(model, table, converted(source, model).ask(table))
    with pytest.raises(ValueError, match="row 0: the value 'CA' of column 'country' is no category"):
        converted(source, fitted("categories", "binary", xgb())).ask(table)


def test_a_gap_that_the_library_rejects_is_an_error_that_names_the_column(source):
    served = converted(source, fitted("small", "binary", scaled(LogisticRegression())))
    with pytest.raises(ValueError, match="row 1: the value nan of column 'age' is or leads to a gap"):
        served.ask(VIEWS["small"](TRAIN)[:2].assign(age=[1, np.nan]))


@pytest.mark.parametrize("gap", [None, np.nan, ""])
def test_the_empty_text_stands_for_whatever_gap_the_training_data_had(source, gap):
    table = pd.DataFrame({"city": pd.Series(["São Paulo", "東京", "nan", gap] * 9, dtype=object)})
    model = make_pipeline(pre.OneHotEncoder(), Ridge()).fit(table, [1, 2, 3, 4] * 9)
    assert_answers_as(model, table, converted(source, model).ask(table))


def filled(encoder, **options):
    return make_pipeline(SimpleImputer(strategy="most_frequent", **options), encoder, LogisticRegression())


def with_gaps(name, gap):
    return pd.DataFrame({name: TRAIN[name].astype(object).where(TRAIN["country"].notna(), gap)})


NARROW = VIEWS["small"](TRAIN).astype(np.float32)
CODES_FIRST = make_column_transformer((pre.OrdinalEncoder(), ["shop"]), remainder="passthrough")
TYPED = {
    "None behind an imputer": (with_gaps("country", None), filled(pre.OneHotEncoder())),
    "None that is imputed": (with_gaps("country", None), filled(pre.OneHotEncoder(), missing_values=None)),
    "None among numbers": (with_gaps("shop", None), filled(pre.OneHotEncoder())),
    "imputed truth values": (with_gaps("is_new", np.nan), filled(pre.OneHotEncoder())),
    "truth values with gaps": (with_gaps("is_new", np.nan), make_pipeline(pre.OneHotEncoder(), forest())),
    "FP32 powers": (NARROW, make_pipeline(pre.PowerTransformer(), xgb())),
    "FP32 range": (NARROW, make_pipeline(pre.MinMaxScaler(), xgb())),
    "FP32 array": (NARROW.to_numpy(), make_pipeline(SimpleImputer(), pre.StandardScaler(), xgb())),
    "FP32 scaler": (NARROW, make_pipeline(pre.StandardScaler(), xgb())),
    "FP32 scaler of whole numbers": (NARROW[["age"]], make_pipeline(pre.StandardScaler(), xgb())),
    "FP32 scaler with gaps": (TRAIN[NUMBERS].astype(np.float32), make_pipeline(pre.StandardScaler(), xgb())),
    "FP32 scaler and histograms": (NARROW, make_pipeline(
        pre.StandardScaler(), ensemble.HistGradientBoostingClassifier(max_iter=9, max_bins=32)
    )),
    "FP64 scaler": (NARROW.astype(float), make_pipeline(pre.StandardScaler(), xgb())),
    "FP64 scaler of whole numbers": (TRAIN[["age"]], make_pipeline(pre.StandardScaler(), xgb())),
    "FP32 that overflows": (NARROW / 1e4, make_pipeline(SimpleImputer(), naive_bayes.GaussianNB())),
    "int8 categories": (TRAIN[["shop"]].astype(np.int8).astype("category"), xgb()),
    "int32 categories": (TRAIN[["shop"]].astype(np.int32).astype("category"), xgb()),
    "a matrix of objects": (TRAIN[["shop", "age", "is_new"]], make_pipeline(
        CODES_FIRST, ensemble.HistGradientBoostingClassifier(max_iter=3, categorical_features=[0])
    )),
}  # fmt: skip


@pytest.mark.parametrize("name", TYPED)
def test_a_model_without_a_signature_answers_its_training_table_as_its_library_does(source, name):
    table, model = TYPED[name]
    model.fit(table, TARGETS["binary"])
    assert_answers_as(model, table, converted(source, model).ask(table))


@pytest.mark.parametrize(
    ("table", "model"),
    [
        (TRAIN[["is_new"]], scaled(xgb())),
        (with_gaps("is_new", np.nan), filled(pre.OneHotEncoder())),
    ],
    ids=["scaled", "with gaps"],
)
def test_truth_values_in_a_signature_get_the_librarys_answers(source, table, model):
    model.fit(table, TARGETS["binary"])
    options = {"serialization_format": "cloudpickle", "pip_requirements": []}
    mlflow.sklearn.save_model(model, source, signature=infer_signature(table), **options)
    assert_answers_as(model, table, Converted(source).ask(table))


def test_categories_that_fp64_cannot_tell_apart_are_refused(source):
    model = make_pipeline(pre.OneHotEncoder(), Ridge()).fit(TRAIN[["shop"]] + 2**60, TARGETS["price"])
    with pytest.raises(StallingError, match=r"FP64 cannot tell from its neighbours.*as texts"):
        converted(source, model)


def test_lightgbm_is_refused_if_its_categories_may_belong_to_a_column_that_was_not_declared(source):
    table = pd.DataFrame({"shop": pd.Categorical(TRAIN["shop"]), "group": TRAIN["age"] % 3})
    model = lgb().fit(table, TARGETS["binary"], categorical_feature=["group"])
    with pytest.raises(StallingError, match="which columns its lists of categories belong to"):
        converted(source, model)


def test_a_signature_gives_the_types_and_the_precision_of_the_columns(source):
    table = VIEWS["small"](TRAIN).astype(np.float32).assign(note="unused", is_new=TRAIN["is_new"])
    columns = make_column_transformer(
        (pre.StandardScaler(), ["amount", "age", "balance"]), ("passthrough", ["is_new"])
    )
    model = make_pipeline(columns, xgb()).fit(table, TARGETS["binary"])
    options = {
        "signature": infer_signature(table),
        "serialization_format": "cloudpickle",
        "pip_requirements": [],
    }
    mlflow.sklearn.save_model(model, source, **options)

    served = Converted(source)

    assert served.types == {"amount": "FP64", "age": "FP64", "balance": "FP64", "is_new": "BOOL"}
    assert [each["name"] for each in served.inputs if each["optional"]] == ["note"]
    assert_answers_as(model, table, served.ask(table))


def test_the_method_that_mlflow_would_call_is_served_or_refused(source):
    table = VIEWS["small"](TRAIN)
    model = LogisticRegression().fit(table, TARGETS["binary"])

    def logged(method):
        options = {"serialization_format": "cloudpickle", "pip_requirements": []}
        mlflow.sklearn.save_model(model, source / method, pyfunc_predict_fn=method, **options)
        return source / method

    expected = mlflow.pyfunc.load_model(str(logged("predict_proba"))).predict(table)
    np.testing.assert_allclose(Converted(source / "predict_proba").ask(table)["scores"], expected, atol=1e-5)
    with pytest.raises(StallingError, match="logged with pyfunc_predict_fn='decision_function'"):
        Converted(logged("decision_function"))


class OwnScaler(pre.StandardScaler):
    def transform(self, table):
        return super().transform(table) * 2


def halved(table):
    return table / 2


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (make_pipeline(OwnScaler(), Ridge()), "has a .*OwnScaler, which is not converted.*model.py"),
        (make_pipeline(pre.FunctionTransformer(halved), Ridge()), "function halved.*np.log1p"),
        (neighbors.KNeighborsRegressor(), "has a sklearn.neighbors.KNeighborsRegressor"),
        (lgb(True, linear_tree=True), "linear_tree=True"),
        (pre.StandardScaler(), "holds a StandardScaler, which is no estimator"),
    ],
)
def test_what_is_not_converted_is_refused_by_name(source, model, problem):
    with pytest.raises(StallingError, match=problem):
        converted(source, fitted("small", "price", model))


def test_names_of_categories_outside_ascii_are_refused_where_xgboost_damages_them(source):
    table = pd.DataFrame({"city": pd.Categorical(["São Paulo", "Tokyo"] * 9)})
    model = xgb().fit(table, [0, 1] * 9)
    saved = json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]["model"]["cats"]
    if len(saved["enc"][0]["values"]) == len("São PauloTokyo".encode()):
        assert_answers_as(model, table, converted(source, model).ask(table))
    else:
        with pytest.raises(StallingError, match="'city' have characters outside ASCII"):
            converted(source, model)


@pytest.mark.parametrize("version", ["1.3.2", "9.0.0"])
def test_a_version_of_scikit_learn_that_may_be_misread_is_refused(source, monkeypatch, version):
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", version)
        (source / "model.pkl").write_bytes(pickled(fitted("small", "price", Ridge())))
    with pytest.raises(StallingError, match=f"saved by scikit-learn {version}, and the operator has"):
        Converted(source)


def test_a_calibration_of_lightgbm_from_before_its_decision_function_is_refused(source):
    model = fitted("gaps", "binary", calibration.CalibratedClassifierCV(lgb(), cv=2))
    for fold in model.calibrated_classifiers_:
        del fold.estimator._fitted_with_feature_names
    with pytest.raises(StallingError, match=r"calibration of LightGBM 4\.6 or earlier"):
        converted(source, model)


def test_a_file_of_a_later_xgboost_is_refused(source):
    saved = json.loads(fitted("gaps", "binary", xgb()).get_booster().save_raw("json"))
    (source / "model.json").write_text(json.dumps(saved | {"version": [9, 1, 0]}, indent=2))
    with pytest.raises(StallingError, match=r"saved by XGBoost 9\.1"):
        Converted(source)


@pytest.mark.parametrize("name", ["model.json", "model.txt", "model.joblib"])
def test_a_file_that_is_cut_short_is_refused(source, name):
    whole = {
        "model.json": lambda: fitted("gaps", "binary", xgb()).get_booster().save_raw("json"),
        "model.txt": lambda: fitted("gaps", "binary", lgb()).booster_.model_to_string().encode(),
        "model.joblib": lambda: pickled(fitted("gaps", "binary", forest())),
    }[name]()
    (source / name).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(StallingError, match=r"does not load|cut short"):
        Converted(source)


def test_the_spec_may_name_only_the_task_that_the_model_has(source):
    model = fitted("small", "price", Ridge())
    assert converted(source, model, task="TabularRegression").proven.task == "TabularRegression"
    for task in ("TabularClassification", "Embedding"):
        with pytest.raises(StallingError, match=f"spec.task is {task}, but"):
            Converted(source, task=task)


def test_among_several_pickles_the_model_is_the_one_that_is_named_so(source):
    model = fitted("small", "price", Ridge())
    for name in ("scaler.pkl", "encoder.pkl"):
        (source / name).write_bytes(pickled(pre.StandardScaler()))
    with pytest.raises(StallingError, match="several files that may be the model"):
        Converted(source)
    assert converted(source, model).proven.task == "TabularRegression"

"""Tabular models go from their files, or from MLflow's registry, through the sandbox to a real Triton."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import mlflow.lightgbm
import mlflow.sklearn
import mlflow.xgboost
import numpy as np
import pytest
import skops.io
import urllib3
from mlflow.models import infer_signature
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from dev.tables import payments, tensors_of, with_categories
from dev.triton import InferenceError
from tests.support.conversions import refused
from tests.support.models import message, reason
from tests.support.pipeline import pipeline, proxy, sandbox
from tests.support.served import site, triton_fixture
from tests.support.tables import TARGETS, TRAIN, assert_answers_as, lgb, pickled, prepared, xgb
from triton_operator import release

__all__ = ["pipeline", "proxy", "sandbox", "site"]
pytestmark = pytest.mark.slow

UNSEEN = payments(10_000, seed=1)[0]
LARGE = {
    "amount": 90_000,
    "paid at": 1_700_090_000,
    "age": 59,
    "balance": 3,
    "country": "BR",
    "shop": 20,
    "is_new": True,
}
PLAIN = TRAIN[["age", "balance"]]


triton = triton_fixture(only_numpy=True)  # its Python has nothing else, as in NVIDIA's image


def request_for(status, table):
    return tensors_of(table, {each.name: each.data_type for each in status.signature.inputs})


def ask(triton, status, table):
    answers = [
        triton.infer("m", request_for(status, table[at : at + 1000])) for at in range(0, len(table), 1000)
    ]
    return {name: np.concatenate([each[name] for each in answers]) for name in answers[0]}


def serve(site, name, content, **spec):
    site.bucket.put(name, content)
    return site.apply("m", site.bucket.uri(name), **spec)


@pytest.mark.parametrize(
    ("flavour", "model", "target", "label"),
    [
        (mlflow.xgboost, xgb(), "binary", 1),
        (mlflow.lightgbm, lgb(), "names", "high"),
        (mlflow.sklearn, prepared(RandomForestClassifier(30, random_state=0, n_jobs=2)), "verdict", "fraud"),
    ],
    ids=["xgboost", "lightgbm", "sklearn"],
)
def test_a_registered_model_answers_named_columns_as_its_library_does(
    site, triton, mlflow_server, flavour, model, target, label
):
    as_trained = (lambda table: table) if flavour is mlflow.sklearn else with_categories
    model.fit(as_trained(TRAIN), TARGETS[target])
    name, options = f"payments-{target}", {}
    if flavour is not mlflow.xgboost:
        options["skops_trusted_types"] = skops.io.get_untrusted_types(data=skops.io.dumps(model))
    with mlflow_server.client() as client:
        signature = infer_signature(TRAIN)
        flavour.log_model(
            model, signature=signature, registered_model_name=name, pip_requirements=[], **options
        )
        client.set_registered_model_alias(name, "champion", "1")
    site.credentials = mlflow_server.secret()

    status = site.publish(
        "m", f"models:/{name}@champion", tests=[{"name": "large", "row": LARGE, "label": label}]
    )

    assert (status.format, status.conversion.task) == ("table", "TabularClassification")
    assert [each.name for each in status.signature.inputs] == list(TRAIN)
    assert_answers_as(model, as_trained(UNSEEN), ask(triton, status, UNSEEN))


def test_requests_are_batched_and_a_bad_one_fails_no_other(site, triton):
    model = prepared(LogisticRegression(), encoder=OneHotEncoder()).fit(TRAIN, TARGETS["verdict"])
    waiting = {"dynamicBatching": {"maxQueueDelayMicroseconds": 20_000_000, "preferredBatchSize": [8]}}
    status = serve(site, "model.skops", skops.io.dumps(model), config=waiting, skipChecks=["Trial"])
    assert status.holds("Ready"), message(status)
    requests = [request_for(status, UNSEEN[row : row + 1]) for row in range(9)]
    requests[1]["country"][0, 0], requests[2]["country"][0, 0] = b"XX", b"\xff"
    requests[3]["amount"] = np.array([[np.inf]])
    del requests[4]["age"]

    def answer(request):
        try:
            return triton.infer("m", request)
        except InferenceError as error:
            return str(error)

    with ThreadPoolExecutor(9) as pool:
        answers = list(pool.map(answer, requests))

    assert "400" in answers[1]
    assert "'XX' of column 'country' is no category that the model was trained on" in answers[1]
    assert "column 'country' is no category" in answers[2]
    assert "inf of column 'amount' is too large" in answers[3]
    assert "age" in answers[4]
    for row in (0, 5, 6, 7, 8):
        assert_answers_as(model, UNSEEN[row : row + 1], answers[row])
    assert triton.executions("m") == 1


def test_a_row_test_and_a_json_request_may_have_gaps(site, triton):
    model = lgb(regressor=True).fit(with_categories(TRAIN), TARGETS["price"])
    row = TRAIN[TRAIN["amount"].isna() & TRAIN["country"].isna()][:1]
    expected = float(model.predict(with_categories(row))[0])
    cells = {name.replace(" ", "_"): values[0] for name, values in row.dropna(axis=1).to_dict("list").items()}
    text, test = model.booster_.model_to_string().encode(), {"name": "gaps", "row": cells | {"amount": None}}

    wrong = serve(site, "model.txt", text, tests=[test | {"value": expected * 1.01}])
    status = serve(site, "model.txt", text, tests=[test | {"value": expected}])

    assert reason(wrong) == "TestFailed"
    assert (status.holds("Ready"), status.conversion.task) == (True, "TabularRegression")
    inputs = [
        {"name": name, "datatype": "BYTES" if name == "country" else "FP64", "shape": [1, 1], "data": [value]}
        for name, value in (
            cells | {"amount": np.nan, "country": "", "is_new": float(cells["is_new"])}
        ).items()
    ]
    reply = urllib3.request("POST", f"{triton.url}/v2/models/m/infer", body=json.dumps({"inputs": inputs}))
    assert reply.json()["outputs"][0]["data"] == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    ("test", "problem"),
    [
        ({"row": LARGE | {"amonut": 1}, "label": "fraud"}, "has no column 'amonut', only amount"),
        (
            {"row": LARGE | {"country": False}, "label": "fraud"},
            "cannot hold False (in YAML, put it in quotes)",
        ),
        ({"row": LARGE, "label": "Fraud"}, "has no label 'Fraud'"),
        ({"row": LARGE, "value": 1}, "has no output 'value'"),
    ],
)
def test_a_row_test_that_cannot_pass_says_why(pipeline, test, problem):
    model = prepared(LogisticRegression()).fit(TRAIN, TARGETS["verdict"])
    refusal = refused(pipeline, {"model.pkl": pickled(model)}, tests=[{"name": "t"} | test])
    assert refusal.startswith("TestFailed")
    assert problem in refusal


def test_a_retrain_may_not_drop_or_retype_a_column_or_reorder_the_classes(pipeline):
    def retrained(table, target):
        model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(table, target)
        return serve(
            pipeline, f"model-{len(pipeline.reports)}-{id(model)}.joblib", pickled(model, compress=3)
        )

    table, levels = TRAIN[["country", "shop"]], np.array([1, 2, 10])[TARGETS["classes"]]
    assert retrained(table, levels).holds("Ready")
    for status, problem in (
        (retrained(table[["country"]], levels), "input 'shop' is removed"),
        (retrained(table.astype({"shop": str}), levels), "input 'shop' changes from FP64 to STRING"),
        (retrained(table, levels.astype(str)), "label 1 would change from '2' to '10'"),
    ):
        assert (reason(status), status.version) == ("BreakingChange", 1)
        assert problem in message(status)
    assert retrained(table[["shop", "country"]][:200], levels[:200]).version == 2


def test_a_retrain_is_evaluated_on_a_table_with_no_further_setting(site):
    holdout, risk = payments(2000, seed=2)
    verdicts = np.where(risk > 0, "fraud", "fine")
    site.bucket.put("holdout.parquet", holdout.assign(verdict=verdicts).to_parquet())
    evaluation = {
        "data": site.bucket.uri("holdout.parquet"),
        "target": "verdict",
        "require": [{"metric": "AUC", "maxDrop": 0.02}, {"metric": "Accuracy", "min": 0.5}],
    }
    good = prepared(lgb()).fit(TRAIN, TARGETS["verdict"])
    poor = prepared(lgb()).fit(TRAIN, np.roll(TARGETS["verdict"], 1))

    status = serve(site, "good.pkl", pickled(good), evaluation=evaluation)
    refusal = serve(site, "poor.pkl", pickled(poor), evaluation=evaluation)

    expected = [roc_auc_score(verdicts, good.predict_proba(holdout)[:, 1]), good.score(holdout, verdicts)]
    assert [each.value for each in status.evaluation.metrics] == pytest.approx(expected, abs=1e-4)
    assert (reason(refusal), refusal.version) == ("EvaluationFailed", 1)


def test_a_column_may_have_any_name_even_that_of_an_output(site, triton):
    names = ["value", 'größe "m²"', "a\\b\n{c}", "${x}", "array"]
    table = TRAIN[["age", "balance", "shop", "age", "balance"]].set_axis(names, axis=1)
    model = Ridge().fit(table, TARGETS["price"])
    status = serve(site, "model.pkl", pickled(model))
    assert status.holds("Ready"), message(status)
    assert_answers_as(model, table, ask(triton, status, table))


def test_a_later_release_proves_the_published_files_and_keeps_them(pipeline, monkeypatch):
    first = serve(pipeline, "model.pkl", pickled(xgb().fit(PLAIN, TARGETS["binary"])))
    monkeypatch.setattr(release, "CONVERTER_VERSION", release.CONVERTER_VERSION + 1)
    started = pipeline.sandbox.tasks_started

    status = pipeline.again("m")

    assert pipeline.sandbox.tasks_started > started
    assert (status.holds("Ready"), status.version, status.digest) == (True, 1, first.digest)
    assert "ConversionWrong" not in pipeline.events


class Doubler(TransformerMixin, BaseEstimator):
    def fit(self, table, target=None):
        return self

    def transform(self, table):
        return table * 2


def test_a_transformer_of_the_users_own_is_refused_with_what_to_do(pipeline, monkeypatch):
    monkeypatch.setattr(Doubler, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "Doubler", Doubler, raising=False)
    model = make_pipeline(Doubler(), Ridge()).fit(PLAIN, TARGETS["price"])

    refusal = refused(pipeline, {"model.joblib": pickled(model)})

    assert refusal.startswith("ConversionFailed")
    assert "Doubler" in refusal
    assert "model.py" in refusal


@pytest.mark.parametrize("jobs", [None, -1])
def test_a_model_that_would_use_every_core_is_converted_in_the_sandbox(pipeline, jobs):
    members = [
        ("forest", RandomForestClassifier(3, n_jobs=jobs)),
        ("histograms", HistGradientBoostingClassifier(max_iter=2)),
        ("lightgbm", lgb(n_jobs=jobs, n_estimators=2)),
        ("xgboost", xgb(n_jobs=jobs, n_estimators=2)),
    ]
    model = prepared(VotingClassifier(members, voting="soft")).fit(TRAIN, TARGETS["binary"])
    model[0].n_jobs = jobs
    status = serve(pipeline, "model.pkl", pickled(model))
    assert status.holds("Ready"), message(status)


def test_a_pickle_is_opened_only_in_the_sandbox(pipeline, tmp_path):
    class Writer:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    assert "PermissionError" in refused(pipeline, {"model.pkl": pickled(Writer())})
    assert not (tmp_path / "written").exists()

"""The code that serves a text model, and the parts of its proof, around a network that only counts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.checkpoints import texts
from triton_operator.api.tensors import ModelTest, Tensor
from triton_operator.conversion.proof import compare
from triton_operator.conversion.sentence_modules import Pooler, SentenceRecipe
from triton_operator.conversion.text_model import TextModel
from triton_operator.errors import StallingError

WORDS = {"?": 0, "one": 1, "two": 2, "poison": 3, "added": 4}


def counter(runs, **settings):
    def network(tensors):
        runs.append(tensors["input_ids"].shape)
        if (tensors["input_ids"] == WORDS["poison"]).any():
            raise RuntimeError("poisoned")
        return (tensors["input_ids"] * tensors["attention_mask"]).sum(1, keepdims=True).astype(np.float32)

    tokenizer = Tokenizer(models.WordLevel(WORDS, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    usual = {
        "task": "Embedding",
        "inputs": ["input_ids", "attention_mask"],
        "vocabulary": 4,
        "pad": 2,
        "shares": True,
        "marker": None,
    }
    return TextModel(usual | {"prompt": "", "lower": True} | settings, tokenizer, network)


def test_each_bad_text_gets_its_own_error_and_fails_no_other():
    requests = [["One two"], [b"\xff"], [""], ["one", "poison"], ["added"], ["two two two", "one"]]
    answers = counter([]).answer([(texts(*each), None) for each in requests])
    assert [each["embedding"].tolist() if isinstance(each, dict) else str(each) for each in answers] == [
        [[3]],
        "text 0 is not UTF-8: invalid start byte at byte 0",
        "text 0 has no tokens, and this model needs at least one",
        "poisoned",
        "text 0 has the token 'added', for which the model has no weights",
        [[6], [1]],
    ]


@given(st.lists(st.lists(st.integers(1, 600), min_size=1, max_size=4), min_size=1, max_size=8), st.booleans())
def test_rows_come_back_in_order_however_they_are_grouped(requests, shares):
    runs = []
    answers = counter(runs, shares=shares).answer(
        [(texts(*("one " * n for n in each)), None) for each in requests]
    )
    assert [each["embedding"].ravel().tolist() for each in answers] == requests
    padding = sum(rows * length for rows, length in runs) - sum(map(sum, requests))
    assert padding <= 256 * len(runs) * shares


def test_rows_share_a_run_only_with_as_many_of_the_marker():
    runs = []
    counter(runs, marker=WORDS["two"]).answer([(texts("one two", "two two", "one one two"), None)])
    assert runs == [(2, 3), (1, 2)]


@pytest.mark.parametrize(
    ("activation", "scores"), [("softmax", [1.0]), ("sigmoid", [1 / (1 + np.exp(-3))]), ("none", [3.0])]
)
def test_scores_follow_the_activation(activation, scores):
    model = counter([], task="TextClassification", labels=["only"], activation=activation)
    (answer,) = model.answer([(texts("one"), texts("two"))])
    assert (answer["label"].tolist(), answer["scores"][0].tolist()) == ([[b"only"]], pytest.approx(scores))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("cls", 2),
        ("max", 8),
        ("mean", 5),
        ("mean_sqrt_len_tokens", 15 / 3**0.5),
        ("weightedmean", (2 + 2 * 8 + 3 * 5) / 6),
        ("lasttoken", 5),
    ],
)
def test_pooling_leaves_the_padding_out(mode, expected):
    tokens, mask = torch.tensor([[[2.0], [8], [5], [99]]]), torch.tensor([[1, 1, 1, 0]])
    assert Pooler(SentenceRecipe((mode,)))(tokens, mask).item() == pytest.approx(expected)


@pytest.mark.parametrize("got", [[1.01, -1e9], [np.nan, -1e9], [1, -1e8], [[1, -1e9]]], ids=str)
def test_a_proof_fails_on_any_real_difference(got):
    expected = [np.array([1, -1e9], np.float32)]
    assert compare(expected, [np.array([1.0005, -1e9], np.float32)], "x") == pytest.approx(5e-4, rel=0.01)
    with pytest.raises(StallingError, match="The converted model is wrong"):
        compare(expected, [np.array(got, np.float32)], "x")


@pytest.mark.parametrize(
    ("entities", "passes"),
    [([{"word": "Ada", "label": "PER"}], True), ([{"word": "Ada", "label": "LOC"}], False), ([], False)],
)
def test_a_test_compares_entities_by_word_and_label(entities, passes):
    found = '[{"label": "PER", "score": 0.9, "start": 0, "end": 3, "word": "Ada"}]'
    answer = {"entities": Tensor(name="entities", data_type="BYTES", shape=[1, 1], data=[found])}
    test = ModelTest.model_validate({"name": "t", "text": "Ada", "entities": entities}).in_tensors()
    assert (test.mismatch(answer) is None) == passes

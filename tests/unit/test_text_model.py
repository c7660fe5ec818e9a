"""The code that serves a text model, around a network that only counts. Tokens and entities are transformers'."""

import json
import threading
from functools import cache

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from tests.support.checkpoints import TEXT, WORDS, model_of, texts, tokeniser
from triton_operator.api.tensors import ModelTest, Tensor
from triton_operator.conversion.runtime import tokens, words
from triton_operator.conversion.runtime.text_model import CPU, TextModel, TextRequest
from triton_operator.conversion.runtime.turns import Job, Turns

COUNTED = {"?": 0, "one": 1, "two": 2, "poison": 3, "added": 4}
USUAL = {
    "decoder": "embedding", "inputs": ["input_ids", "attention_mask"], "vocabulary": 10**6, "pad": 2, "shares": True,
    "marker": None, "limit": 600, "side": "right", "overlap": None, "keeps_empty_pair": False,
    "split_special_tokens": False,
}  # fmt: skip


def usual(**settings):
    return USUAL | {"prompts": {"": {"text": "", "limit": settings.get("limit", USUAL["limit"])}}} | settings


def rows_of(tokeniser, text, pair):
    return tokeniser.tokenise([tokens.Text(0, 0, text.encode(), pair and pair.encode())])[0]


def counter(runs, **settings):
    def network(tensors):
        runs.append(tensors["input_ids"].shape)
        if (tensors["input_ids"] == COUNTED["poison"]).any():
            raise RuntimeError("poisoned")
        return (tensors["input_ids"] * tensors["attention_mask"]).sum(1, keepdims=True).astype(np.float32)

    tokenizer = Tokenizer(models.WordLevel(COUNTED, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return TextModel(usual(vocabulary=4, **settings), tokenizer, network)


def in_turns(model, request):
    steps = model.answer_in_turns(TextRequest(*request))
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def test_each_bad_text_gets_its_own_error_and_fails_no_other():
    requests = [["one two"], [b"\xff"], [""], ["one", "poison"], ["added"], ["two two two", "one"]]
    answers = counter([]).answer([(texts(*each), None) for each in requests])
    assert [each["embedding"].tolist() if isinstance(each, dict) else str(each) for each in answers] == [
        [[3]],
        "text 0 is not UTF-8: invalid start byte at byte 0",
        "text 0 has no tokens, and this model needs at least one",
        "poisoned",
        "text 0 has the token 'added', for which the model has no weights",
        [[6], [1]],
    ]


def test_a_text_too_long_for_the_memory_of_attention_is_an_error_and_is_never_run():
    runs, most = [], tokens.MAX_ROW_TOKENS
    requests = [
        (texts("one " * most), None),
        (texts("one " * (most + 1)), None),
        (texts("one " * most), texts("two")),
    ]
    fits, *too_long = counter(runs, limit=10**5).answer(requests)
    assert (fits["embedding"].tolist(), runs) == ([[most]], [(1, most)])
    assert {str(each) for each in too_long} == {
        f"text 0 has over {most} tokens, which is the model's MAX_TOKENS"
    }
    (raised,) = counter([], limit=10**5, max_tokens=2 * most).answer(requests[1:2])
    assert raised["embedding"].tolist() == [[most + 1]]


@given(st.lists(st.lists(st.integers(1, 600), min_size=1, max_size=4), min_size=1, max_size=8), st.booleans())
def test_rows_come_back_in_order_however_they_are_grouped(requests, shares):
    runs = []
    answers = counter(runs, shares=shares).answer(
        [(texts(*("one " * n for n in each)), None) for each in requests]
    )
    assert [each["embedding"].ravel().tolist() for each in answers] == requests
    padding = sum(rows * length for rows, length in runs) - sum(map(sum, requests))
    assert padding <= CPU.spare_tokens * len(runs) * shares


@given(st.lists(st.integers(1, 600), min_size=1, max_size=30))
@settings(max_examples=30)
def test_a_large_request_is_answered_in_order_by_short_runs(lengths):
    runs = []
    answer = in_turns(counter(runs), (texts(*("one " * n for n in lengths)), None))
    assert answer["embedding"].ravel().tolist() == lengths
    assert max(rows * length for rows, length in runs) <= 2048


def test_a_large_request_ends_at_its_first_bad_text():
    runs = []
    answer = in_turns(counter(runs), (texts(*["one " * 500] * 40, b"\xff"), None))
    assert (str(answer), runs) == ("text 40 is not UTF-8: invalid start byte at byte 0", [])


def test_each_row_has_its_own_prompt_and_tokens_are_counted_only_on_request():
    named = {"": ("one ", 600), "q": ("two two ", 3)}
    model = counter(
        [], prompts={name: {"text": text, "limit": limit} for name, (text, limit) in named.items()}
    )
    plain, counted, unknown = model.answer(
        [
            (texts("one"), None),
            (texts("one one", "one one"), None, texts("q", ""), True),
            (texts("one", "one"), None, texts("q", b"n\xf6")),
        ]
    )
    assert {name: each.tolist() for name, each in plain.items()} == {"embedding": [[2]]}
    assert (counted["embedding"].tolist(), counted["token_count"].tolist()) == ([[5], [3]], [[3], [3]])
    assert str(unknown) == "prompt_name 1 is 'n\ufffd', and the model's prompts are: q"


def test_large_requests_take_turns_and_a_cancelled_one_stops():
    done, order, started, turns = [], [], threading.Event(), Turns()

    def steps(name, count):
        started.wait()
        for _ in range(count):
            order.append(name)
            yield
        return name

    turns.add(Job(steps("long", 50), lambda: False, done.append))
    turns.add(Job(steps("gone", 50), lambda: "gone" in order, lambda error: done.append(str(error))))
    turns.add(Job(steps("short", 2), lambda: False, done.append))
    started.set()
    turns.finish()
    assert (done, order.count("gone")) == (["the client cancelled the request", "short", "long"], 1)


def test_rows_share_a_run_only_with_as_many_of_the_marker():
    runs = []
    counter(runs, marker=COUNTED["two"]).answer([(texts("one two", "two two", "one one two"), None)])
    assert runs == [(2, 3), (1, 2)]


@pytest.mark.parametrize(
    ("activation", "scores"), [("softmax", [1.0]), ("sigmoid", [1 / (1 + np.exp(-3))]), ("none", [3.0])]
)
def test_scores_follow_the_activation(activation, scores):
    model = counter([], decoder="label", labels=["only"], activation=activation)
    (answer,) = model.answer([(texts("one"), texts("two"))])
    assert (answer["label"].tolist(), answer["scores"][0].tolist()) == ([[b"only"]], pytest.approx(scores))


PIECES = [*WORDS, " ", " ", "  ", ".", "[SEP]", "é", "東", "1", "23", "a" * 60, "\n"]


@cache
def trained(kind):
    """A tokeniser of each family, as JSON."""
    if kind == "WordPiece":
        return tokeniser().backend_tokenizer.to_str()
    backend = Tokenizer(models.Unigram() if kind == "Unigram" else models.BPE())
    digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+|."), "isolated")
    backend.pre_tokenizer = {"Unigram": pre_tokenizers.Metaspace(), "BPE": digits, "whole BPE": None}[kind]
    options = {"vocab_size": 70, "special_tokens": ["[SEP]", "[UNK]"], "show_progress": False}
    trainer = (
        trainers.UnigramTrainer(**options, unk_token="[UNK]")
        if kind == "Unigram"
        else trainers.BpeTrainer(**options)
    )
    backend.train_from_iterator(
        ["".join(np.random.default_rng(seed).choice(PIECES, 50)) for seed in range(9)], trainer
    )
    backend.post_processor = processors.BertProcessing(("[SEP]", 0), ("[UNK]", 1))
    return backend.to_str()


def text_of(seed, pieces):
    return "".join(np.random.default_rng(seed).choice(PIECES, pieces))


@given(
    st.sampled_from(["WordPiece", "Unigram", "BPE", "whole BPE"]),
    st.integers(12, 40),
    st.sampled_from(["left", "right"]),
    st.integers(0, 99),
    *[st.sampled_from([0, 1, 4, 12, 30, 400, 410, 1500])] * 2,
)
@settings(max_examples=100)
def test_the_tokens_are_those_that_truncation_leaves(kind, limit, side, seed, first, second):
    text, pair = text_of(seed, first), text_of(seed + 1, min(second, 410)) if second else None
    library = Tokenizer.from_str(trained(kind))
    library.enable_truncation(limit, direction=side)
    expected = library.encode(text, pair)
    ours = tokens.Tokeniser(Tokenizer.from_str(trained(kind)), usual(limit=limit, side=side))
    (row,) = rows_of(ours, text, pair)
    assert (row.ids, row.types) == (expected.ids, expected.type_ids)


ODD = [*PIECES, "\t", "\u00a0", "\u0301", "\x00", "Σ", "FILM", "[MASK]", "<new>", "京", "'"]


@pytest.mark.parametrize(
    "added",
    [AddedToken("<new>", lstrip=True, single_word=True), "東京", "the film", "the\tfilm"],
    ids=str,
)
def test_remembered_words_give_the_librarys_tokens(added, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 50)
    library = Tokenizer.from_str(trained("WordPiece"))
    library.add_tokens([added])
    ours = tokens.Tokeniser(Tokenizer.from_str(library.to_str()), usual())
    assert words.splits_at_spaces(library) == (str(added) == "<new>")
    draw = np.random.default_rng(0)
    for _ in range(40):
        batch = [
            "the film",
            *("".join(ODD[n] for n in draw.integers(len(ODD), size=size)) for size in range(20)),
        ]
        rows = ours.tokenise([tokens.Text(0, 0, each.encode()) for each in batch])
        expected = library.encode_batch(batch)
        assert [(row.ids, row.types) for (row,) in rows] == [(each.ids, each.type_ids) for each in expected]


class Watched:
    """Counts the characters that a tokeniser is given."""

    def __init__(self, backend):
        self.backend, self.characters = backend, 0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode_batch(self, batch, **options):
        self.characters += sum(map(len, batch))
        return self.backend.encode_batch(batch, **options)


@pytest.mark.parametrize("side", ["left", "right"])
def test_little_more_of_a_long_text_is_tokenised_than_is_used(side):
    backend, huge = Watched(Tokenizer.from_str(trained("WordPiece"))), "the film " * 200_000
    ours = tokens.Tokeniser(backend, usual(limit=512, side=side))
    assert [
        len(rows_of(ours, *each)[0].ids) for each in ((huge, None), ("good", huge), (huge, huge[:3000]))
    ] == [512] * 3
    assert backend.characters < 100_000


def test_a_text_that_would_have_to_be_tokenised_whole_has_a_limit(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_COUNTED_TOKENS", 3000)
    (answer,) = counter([], limit=9).answer([(texts("one " * 3001), texts("two " * 3001))])
    assert str(answer) == "text 0 and its text_pair both have over 3000 tokens"
    (answer,) = counter([], overlap=2).answer([(texts("a" * (tokens.MAX_WINDOWED_BYTES + 1)), None)])
    assert str(answer) == "text 0 has 262145 bytes, and the most is 262144"


@pytest.mark.parametrize(
    "tags", [["O", "B-PER", "I-PER", "B-LOC"], ["O", "S-PER", "E-PER", "I-PER", "DATE", "B-A-B"]], ids=str
)
def test_entities_are_the_pipelines_also_across_windows(tags):
    model, words = model_of("BertForTokenClassification", 2, tags, **TEXT), tokeniser(model_max_length=16)
    tag = transformers.pipeline("ner", model, tokenizer=words, aggregation_strategy="simple", stride=4)

    def network(tensors):
        return model(**transformers.BatchEncoding(tensors, tensor_type="pt")).logits.detach().numpy()

    chosen = {
        "decoder": "entities",
        "labels": tags,
        "ignored_labels": ["O"],
        "limit": 16,
        "overlap": 4,
        "pad": 0,
    }
    ours = TextModel(usual(**chosen), Tokenizer.from_str(trained("WordPiece")), network)
    sentences = [text_of(seed, 3 + 9 * seed) for seed in range(8)]
    found = map(json.loads, ours.answer([(texts(*sentences), None)])[0]["entities"].ravel())
    assert [[(e["label"], e["start"], e["end"], e["score"]) for e in row] for row in found] == [
        [(e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in row]
        for row in tag(sentences)
    ]


@pytest.mark.parametrize(
    ("entities", "passes"),
    [([{"word": "Ada", "label": "PER"}], True), ([{"word": "Ada", "label": "LOC"}], False), ([], False)],
)
def test_a_test_compares_entities_by_word_and_label(entities, passes):
    found = '[{"label": "PER", "score": 0.9, "start": 0, "end": 3, "word": "Ada"}]'
    answer = {"entities": Tensor(name="entities", data_type="BYTES", shape=[1, 1], data=[found])}
    test = ModelTest.model_validate({"name": "t", "text": "Ada", "entities": entities}).in_tensors()
    assert (test.mismatch(answer) is None) == passes

"""From a checkpoint or an exported program to an answer, on a Triton whose Python has only numpy."""

import io
import json
import os
import queue
import shutil
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import cloudpickle
import numpy as np
import pytest
import torch
import transformers
import urllib3
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tritonclient import grpc

from dev.pretrained import SENTIMENT
from dev.process import HOST, wait_until
from dev.samples import FAIL_ON_LOAD, python_scaler, torchscript_scaler
from dev.triton import InferenceError
from tests.support import graphs
from tests.support.checkpoints import (
    LIMIT,
    TEXT,
    TINY,
    VOCABULARY,
    as_json,
    described,
    model_of,
    saved,
    sentence_model,
    texts,
    tokeniser,
)
from tests.support.conversions import edit_json, exported
from tests.support.models import leftovers, message, reason, snapshot
from tests.support.pipeline import pipeline, proxy, sandbox
from tests.support.served import ROW, site, triton_fixture
from triton_operator.conversion.export.images import describe
from triton_operator.conversion.runtime.tokens import MAX_TEXT_BYTES
from triton_operator.prepare import convert

__all__ = ["pipeline", "proxy", "sandbox", "site"]
pytestmark = pytest.mark.slow

SENTENCES = ["good film", "", "the bad film in london . ada", "é😀 good", "bad " * 500]
BART = {"vocab_size": len(VOCABULARY), "d_model": 8, "init_std": 0.5, "max_position_embeddings": LIMIT} | {
    f"{half}_{size}": 1
    for half in ("encoder", "decoder")
    for size in ("layers", "attention_heads", "ffn_dim")
}


triton = triton_fixture(only_numpy=True)  # its Python has nothing else, as in NVIDIA's image


@pytest.fixture
def conversions(monkeypatch, sandbox):
    """Lists the conversions that have been run."""
    run, done = sandbox.convert, []

    def counted(task, *rest):
        done.extend([task] if task.action == "convert" else [])
        return run(task, *rest)

    monkeypatch.setattr(sandbox, "convert", counted)
    return done


def networks(repository):
    return sorted(path.name for path in repository.glob(".net-*/"))


def settled_networks(site):
    """Makes passes until Triton has let go of the versions that were replaced, as the operator's sweep would."""
    wait_until(lambda: site.again("m") and len(networks(site.repository)) == 1)
    return networks(site.repository)


@contextmanager
def held(network):
    """Has the stand-in that runs a network wait, so that requests queue up."""
    (network / "hold").touch()
    try:
        yield
    finally:
        (network / "hold").unlink(missing_ok=True)


def classifier(seed):
    return model_of("BertForSequenceClassification", seed, ["no", "yes", "maybe"], **TEXT)


def scores_of(model, sentences, **pair):
    classify = transformers.pipeline(
        "text-classification", model, tokenizer=tokeniser(model_max_length=LIMIT)
    )
    answers = (classify([{"text": each, **pair}], top_k=None, truncation=True)[0] for each in sentences)
    by_label = [{each["label"]: each["score"] for each in answer} for answer in answers]
    return np.array([[row[label] for label in model.config.id2label.values()] for row in by_label])


def scores(triton, *sentences, version=None):
    return triton.infer("m", {"text": texts(*sentences)}, version)["scores"]


def described_by(triton):
    parameters = triton.config("m")["parameters"]
    return {name: each["string_value"] for name, each in parameters.items() if name != "NETWORK"}


def over_grpc(inputs):
    return [
        grpc.InferInput(name, each.shape, "BYTES").set_data_from_numpy(each) for name, each in inputs.items()
    ]


def token_counts(triton, inputs):
    with grpc.InferenceServerClient(f"{HOST}:{triton.grpc_port}") as client:
        answer = client.infer("m", over_grpc(inputs), parameters={"count_tokens": True})
    return answer.as_numpy("token_count").ravel().tolist()


def runs_after_cancelling(triton, network):
    """Has a request occupy the model, cancels another behind it, and sends a third. Counts the network's runs."""
    before, ended = triton.executions(network.name), queue.Queue()
    with grpc.InferenceServerClient(f"{HOST}:{triton.grpc_port}") as client:

        def send(text):
            return client.async_infer(
                "m", over_grpc({"text": texts(text)}), lambda **result: ended.put(result)
            )

        with held(network):
            send("good")
            time.sleep(0.3)
            call = send("the film " * 20)  # too long to share a run with the third
            time.sleep(0.2)  # Triton then has it in a batch; if not, Triton itself drops it
            call.cancel()
            ended.get(timeout=60)
            time.sleep(0.5)  # for the cancellation to arrive; the caller tries again if that was too short
        ended.get(timeout=60)
    scores(triton, "good")
    return triton.executions(network.name) - before


def test_the_readmes_model_answers_a_sentence_with_a_label(site, triton):
    tests = [{"name": "praise", "text": "A wonderful film.", "label": "POSITIVE"}]
    status = site.publish("sentiment", f"hf://{SENTIMENT}", source={"secretRef": None}, tests=tests)
    assert (status.format, status.conversion.task) == ("text", "TextClassification")
    assert 0 < status.conversion.largest_difference < 1e-3
    assert "It passed 1 test(s). It answered 5 request(s) as it did" in status.notes[-1]
    sentences = ["I loved it.", "A dull, overlong mess of a film that nobody should have to sit through."]
    answer = triton.infer("sentiment", {"text": texts(*sentences)})
    expected = transformers.pipeline("text-classification", SENTIMENT)(sentences)
    assert answer["label"].ravel().tolist() == [b"POSITIVE", b"NEGATIVE"]
    np.testing.assert_allclose(answer["scores"].max(1), [each["score"] for each in expected], atol=1e-3)

    # Requests of mixed length share their runs, of the model and of its network.
    (network,) = networks(site.repository)
    mixed = ["so good " * (1 + n % 24) for n in range(96)]
    before = [triton.executions(name) for name in ("sentiment", network)]
    with ThreadPoolExecutor(32) as clients:
        with held(site.repository / network):
            asked = [clients.submit(triton.infer, "sentiment", {"text": texts(each)}) for each in mixed]
            wait(asked, 2)
        together = [each.result() for each in asked]
    after = [triton.executions(name) for name in ("sentiment", network)]
    assert max(np.subtract(after, before)) < len(mixed)
    for sentence, crowded in list(zip(mixed, together, strict=True))[:24:5]:
        alone = triton.infer("sentiment", {"text": texts(sentence)})
        np.testing.assert_allclose(crowded["logits"], alone["logits"], atol=1e-4)


def test_a_classifier_through_its_life(site, triton, tmp_path, conversions, monkeypatch):
    first, second = classifier(0), classifier(1)
    uri = site.upload("one", saved(tmp_path / "one", first, tokeniser(), max_shard_size="2KB"))
    assert (tmp_path / "one/model.safetensors.index.json").exists()
    right = first.config.id2label[scores_of(first, ["good film"]).argmax()]

    # A refusal leaves nothing behind but the conversion.
    wrong = next(label for label in first.config.id2label.values() if label != right)
    status = site.apply("m", uri, tests=[{"name": "t", "text": "good film", "label": wrong}])
    assert (reason(status), f"has {right!r} at index 0, expected {wrong!r}" in message(status)) == (
        "TestFailed",
        True,
    )
    assert os.listdir(site.repository) == []
    assert "no label 'never'" in message(
        site.apply("m", uri, tests=[{"name": "t", "text": "a", "label": "never"}])
    )
    status = site.publish("m", uri, tests=[{"name": "t", "text": "good film", "label": right}])
    assert [each.name for each in status.signature.outputs] == ["label", "scores", "logits"]
    assert described_by(triton) == {"TASK": "TextClassification", "ACTIVATION": "softmax"}
    np.testing.assert_allclose(scores(triton, *SENTENCES), scores_of(first, SENTENCES), atol=1e-4)
    pair = {"text": texts("good"), "text_pair": texts("bad film")}
    paired = triton.infer("m", pair)
    assert list(paired) == ["label", "scores", "logits"]
    assert token_counts(triton, pair) == [len(tokeniser()("good", "bad film").input_ids)]
    np.testing.assert_allclose(paired["scores"], scores_of(first, ["good"], text_pair="bad film"), atol=1e-4)
    for bad, cause in (
        (b"caf\xe9", "400 .*text 1 is not UTF-8"),
        (b"a" * (MAX_TEXT_BYTES + 1), "the most is"),
    ):
        with pytest.raises(InferenceError, match=cause):
            scores(triton, "good", bad)

    # Nothing but new content is converted.
    before = snapshot(site.repository)
    site.restart()
    assert site.again("m").holds("Ready")
    assert snapshot(site.repository) == before
    moved = site.upload("moved", saved(tmp_path / "one"))
    assert site.publish("m", moved, task="TextClassification").digest == status.digest
    (old,) = networks(site.repository)
    config = {"parameters": {"MAX_TOKENS": {"stringValue": "8"}}}  # fewer than the trial's texts have
    assert "has over 8 tokens" in message(site.apply("m", moved, task="TextClassification", config=config))
    config = {"instanceGroup": [{"count": 2}]}
    assert site.publish("m", moved, task="TextClassification", config=config).version == 1
    (new,) = settled_networks(site)
    assert (triton.config(new)["instance_group"][0]["count"], new != old, len(conversions)) == (2, True, 1)

    # An update fails no request, and each answer is wholly the old model's or the new one's.
    expected = [scores_of(model, ["good film"]) for model in (first, second)]
    seen, uri = set(), site.upload("two", saved(tmp_path / "two", second, tokeniser()))
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(site.publish, "m", uri)
        while not wait([update], 0.05).done:
            answer = scores(triton, "good film")
            seen.add(tuple(np.allclose(answer, each, atol=1e-4) for each in expected))
    assert seen - {(False, True)} == {(True, False)}
    assert (update.result().version, len(networks(site.repository))) == (2, 2)
    np.testing.assert_allclose(scores(triton, "good film"), expected[1], atol=1e-4)

    # Requests that are queued keep their network through a rollback, and short ones get past a large one.
    many, finished = [SENTENCES[2] * 9] * 1000, []
    (running,) = set(networks(site.repository)) - {new}

    def ask(*sentences):
        answer = scores(triton, *sentences, version=2)
        finished.append(len(sentences))
        return answer

    with ThreadPoolExecutor(9) as pool:
        with held(site.repository / running):
            large = pool.submit(ask, *many)
            wait([large], 1)
            queued = [pool.submit(ask, "good film") for _ in range(8)]
            assert site.publish("m", uri, rollbackTo=3).conversion == status.conversion
            site.again("m")
            assert running in networks(site.repository)
        np.testing.assert_allclose([each.result() for each in queued], [expected[1]] * 8, atol=1e-4)
        np.testing.assert_allclose(large.result(), np.tile(scores_of(second, many[:1]), (1000, 1)), atol=1e-4)
    assert finished == [1] * 8 + [1000]
    np.testing.assert_allclose(scores(triton, "good film"), expected[0], atol=1e-4)

    # A request that is cancelled while it waits is not run.
    (network,) = settled_networks(site)
    assert [each["name"] for each in triton.config(network)["model_warmup"]] == ["zeros"]
    wait_until(lambda: runs_after_cancelling(triton, site.repository / network) == 2)

    # A network that is lost is made again from the version's files.
    triton.unload(network)
    shutil.rmtree(site.repository / network)
    with pytest.raises(InferenceError, match="is not loaded"):
        scores(triton, "good film")
    assert site.again("m").holds("Ready")
    np.testing.assert_allclose(scores(triton, "good film"), expected[0], atol=1e-4)
    triton.unload(network)  # as if the model alone had been loaded by name
    np.testing.assert_allclose(scores(triton, "good film"), expected[0], atol=1e-4)

    site.delete("m")
    assert (os.listdir(site.repository), leftovers(site.root), len(conversions)) == ([], [], 2)
    assert list(site.root.glob(".triton-operator/conversions/*")) == []
    with pytest.raises(InferenceError):
        triton.config(network)


def test_an_mlflow_tagger_gives_the_pipelines_entities_also_when_triton_polls(
    pipeline, start_triton, tmp_path
):
    tags = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    model = model_of("RobertaForTokenClassification", 3, tags, **TEXT)
    saved(tmp_path / "m/model", model)
    saved(tmp_path / "m/components/tokenizer", tokeniser())
    files = saved(tmp_path / "m") | {"MLmodel": b"flavors: {transformers: {model_binary: model}}"}
    tag = transformers.pipeline(
        "ner",
        model,
        tokenizer=tokeniser(model_max_length=LIMIT - 1),
        aggregation_strategy="simple",
        stride=11,
    )
    expected = tag(SENTENCES)
    assert any(each["end"] - each["start"] > len("london") for row in expected for each in row)
    sentence = SENTENCES[2]
    entities = [
        {"word": sentence[each["start"] : each["end"]], "label": each["entity_group"]} for each in expected[2]
    ]

    polling = start_triton(pipeline.repository, "poll")
    pipeline.serve_with(polling)
    tests = [{"name": "t", "text": sentence, "entities": entities}]
    status = pipeline.publish("m", pipeline.upload("m", files), tests=tests)
    assert f"windows of {LIMIT - 1} tokens" in status.notes[0]
    answers = [
        json.loads(each) for each in polling.infer("m", {"text": texts(*SENTENCES)})["entities"].ravel()
    ]
    assert [[(e["label"], e["start"], e["end"], e["score"]) for e in row] for row in answers] == [
        [(e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in row]
        for row in expected
    ]
    pipeline.delete("m")
    assert [path.name for path in pipeline.repository.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("LlamaForSequenceClassification", TEXT | {"pad_token_id": None}),
        ("BartForSequenceClassification", BART),
    ],
    ids=["no padding token", "counts its end tokens"],
)
def test_a_classifier_that_reads_the_last_token_is_right_in_a_batch(
    site, triton, tmp_path, architecture, config
):
    model = model_of(architecture, **config | {"eos_token_id": VOCABULARY.index("[SEP]")})
    ours = tokeniser(eos_token="[SEP]", model_input_names=["input_ids", "attention_mask"])
    status = site.publish("m", site.upload("m", saved(tmp_path, model, ours)))
    assert "alone" not in " ".join(status.notes)
    sentences = ["good film", "bad [SEP] the [SEP] film", "the ada in london", "bad [PAD]"]
    expected = [model(**ours(each, return_tensors="pt")).logits.detach()[0] for each in sentences]
    np.testing.assert_allclose(triton.infer("m", {"text": texts(*sentences)})["logits"], expected, atol=1e-4)


def test_an_embedding_is_what_sentence_transformers_gives(site, triton, tmp_path):
    later = [modules.Dense(8, 3), modules.Normalize()]
    prompts = {"prompts": {"q": "the "}, "default_prompt_name": "q", "truncate_dim": 2}
    folder = sentence_model(tmp_path, None, *later, pooling="max", **prompts)
    files = saved(folder) | {"sentence_bert_config.json": b"\xef\xbb\xbf" + as_json({"max_seq_length": 9})}
    config = {"maxBatchSize": len(SENTENCES)}  # fewer rows than a request of the proof has
    empty = {"text": {"dataType": "TYPE_STRING", "dims": [1], "zeroData": True}}
    # This warm-up would kill a starting Triton.
    config["modelWarmup"] = [{"name": "own", "batchSize": 1, "inputs": empty}]
    assert site.publish("m", site.upload("m", files), config=config).conversion.task == "Embedding"
    assert not triton.config("m")["model_warmup"]
    expected = SentenceTransformer(str(folder))
    expected.max_seq_length = 9
    answer = triton.infer("m", {"text": texts(*SENTENCES)})["embedding"]
    np.testing.assert_allclose(answer, expected.encode(SENTENCES), atol=1e-4)


def test_named_prompts_answer_as_encode_query_and_encode_document(site, triton, tmp_path):
    own = {"query": "good film in ", "document": "london ", "topic": "the "}
    folder = sentence_model(
        tmp_path, pooling=("mean", "weightedmean"), prompts=own, default_prompt_name="topic"
    )
    edit_json(folder / "1_Pooling/config.json", include_prompt=False)
    edit_json(folder / "sentence_bert_config.json", query_length=12)
    added, uri = {"document": 'ada "in" \\ the', "brief": "bad "}, site.upload("m", saved(folder))
    assert "query is 'good film in '" in " ".join(site.publish("m", uri, prompts=added).notes)
    assert described_by(triton) == {"TASK": "Embedding", "PROMPTS": '["brief", "document", "query", "topic"]'}

    library = SentenceTransformer(str(folder), prompts=added)
    expected = {
        "query": library.encode_query(SENTENCES),
        "document": library.encode_document(SENTENCES),
        "brief": library.encode(SENTENCES, prompt_name="brief"),
        "": library.encode(SENTENCES),
    }
    names = texts(*np.repeat(list(expected), len(SENTENCES)).tolist())
    answer = triton.infer("m", {"text": texts(*SENTENCES * len(expected)), "prompt_name": names})
    assert list(answer) == ["embedding"]
    np.testing.assert_allclose(answer["embedding"], np.concatenate(list(expected.values())), atol=1e-4)
    queries = library.preprocess(SENTENCES, prompt=own["query"], task="query")["attention_mask"]
    asked = {"text": texts(*SENTENCES), "prompt_name": names[: len(SENTENCES)]}
    assert token_counts(triton, asked) == queries.sum(1).tolist()
    with pytest.raises(
        InferenceError, match=r"400 .*'qeury', and the model's prompts are: brief, document, q"
    ):
        triton.infer("m", {"text": texts("good"), "prompt_name": texts("qeury")})
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["good"]}
    latin = json.dumps({"inputs": [tensor], "parameters": {"user": "Zoë"}}, ensure_ascii=False)
    refusal = urllib3.request("POST", f"{triton.url}/v2/models/m/infer", body=latin.encode("latin-1"))
    assert (refusal.status, refusal.json()) == (400, {"error": "the request's parameters are not UTF-8"})
    assert "the prompt 'brief' would be gone" in message(site.apply("m", uri))


def test_an_image_model_gives_labels_or_embeddings_and_says_how_to_preprocess(site, triton, tmp_path):
    model = model_of("ViTForImageClassification", 0, ["cat", "dög"], image_size=8, patch_size=4, **TINY)
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    uri = site.upload("m", saved(tmp_path, model, processor))
    status = site.publish("m", uri)
    assert status.conversion.preprocessing.startswith(
        "Convert to RGB, resize to 8 by 8 (bilinear), divide by 255, subtract [0.5, 0.5, 0.5], divide by [0.5,"
    )
    assert status.signature.max_batch_size > 1
    images = [Image.new("RGB", (20, 30), colour) for colour in ("red", "white", "black")]
    pixels = processor(images, return_tensors="np")["pixel_values"]
    expected = transformers.pipeline("image-classification", model, image_processor=processor)(
        images, top_k=1
    )
    answer = triton.infer("m", {"pixel_values": pixels})
    assert [each.decode() for each in answer["label"].ravel()] == [row[0]["label"] for row in expected]
    np.testing.assert_allclose(answer["scores"].max(1), [row[0]["score"] for row in expected], atol=1e-4)

    processor.image_mean = [0.4, 0.5, 0.5]
    status = site.apply("m", site.upload("other", saved(tmp_path, processor)))
    assert (reason(status), "subtract [0.4, 0.5, 0.5]" in message(status)) == ("BreakingChange", True)

    site.publish("m", uri, task="ImageEmbedding", allowBreakingChanges=True)
    first_token = model.vit(torch.from_numpy(pixels))[0][:, 0].detach()
    np.testing.assert_allclose(
        triton.infer("m", {"pixel_values": pixels})["embedding"], first_token, atol=1e-4
    )


def test_a_model_with_no_task_is_served_with_its_own_tensors(site, triton, tmp_path):
    model = model_of("BertForQuestionAnswering", **TEXT)
    uri = site.upload("m", saved(tmp_path, model, tokeniser()))
    assert "set spec.task to Tensors" in message(site.apply("m", uri))
    assert "no weights for classifier.bias" in message(site.apply("m", uri, task="TokenClassification"))
    site.publish("m", uri, task="Tensors")
    tokens = tokeniser()(
        ["good", "the film"], ["bad film in london", "ada"], padding=True, return_tensors="pt"
    )
    answer = triton.infer("m", {name: value.numpy() for name, value in tokens.items()})
    assert answer.keys() == {"start_logits", "end_logits"}
    np.testing.assert_allclose(answer["end_logits"], model(**tokens).end_logits.detach(), atol=1e-4)


def test_an_exported_program_keeps_its_names_and_axes(site, triton, conversions):
    class Net(torch.nn.Module):
        def forward(self, Left, factor, *, right):
            return {"sum": Left.sum(1, keepdim=True) * factor + right, "Left": Left * 2, "mul": right + 1}

    rows, axes = torch.export.Dim("rows"), torch.export.Dim("length", min=3, max=9)
    shapes = {"Left": {0: rows, 1: axes}, "factor": None, "right": {0: rows}}
    archive = exported(Net(), torch.ones(2, 4), 3, kwargs={"right": torch.ones(2, 3)}, dynamic_shapes=shapes)
    site.bucket.put("net.pt2", archive)
    status = site.publish("m", site.bucket.uri("net.pt2"))
    assert [(each.name, each.shape) for each in status.signature.inputs] == [
        ("Left", [-1, -1]),
        ("right", [-1, 3]),
    ]
    assert "[16, 9], [16, 3]; [1, 3], [1, 3]" in status.notes[0]
    answer = triton.infer("m", {"Left": np.ones((1, 7), np.float32), "right": ROW})
    assert (answer["sum"].tolist(), answer["Left_out"].shape) == ([[22, 23, 24]], (1, 7))
    site.publish("m", site.bucket.uri("net.pt2"), dynamicBatching=False, allowBreakingChanges=True)
    assert len(conversions) == 1


def mlflow_folder(module, signature=True):
    file, tensor = io.BytesIO(), {"type": "tensor", "tensor-spec": {"dtype": "float64", "shape": [-1, 3]}}
    torch.save(module, file, pickle_module=cloudpickle)
    described = {"flavors": {"pytorch": {"model_data": "data", "code": None}}}
    described |= {"signature": {"inputs": json.dumps([tensor])}} if signature else {}
    return {"MLmodel": as_json(described), "data/model.pth": file.getvalue()}


def test_a_pickled_mlflow_module_is_served_unless_its_conversion_answers_otherwise(site, triton, tmp_path):
    class Doubles(torch.nn.Dropout):
        def forward(self, features):
            return super().forward(features) * 2

    class Differs(torch.nn.Module):
        def forward(self, features):
            return features * (2 if torch.compiler.is_exporting() else 2.1)

    class Escapes:
        def __reduce__(self):
            return open, (str(tmp_path / "escaped"), "w")

    uri = site.upload("m", mlflow_folder(Doubles(), signature=False))
    assert "give spec.exampleInputs" in message(site.apply("m", uri))
    site.publish("m", uri, exampleInputs=[{"name": "features", "dataType": "FP32", "shape": [1, 3]}])
    for module, cause in ((Differs(), "differs from the original's by 0."), (Escapes(), "Permission denied")):
        status = site.apply("m", site.upload("m", mlflow_folder(module)))
        assert (reason(status), cause in message(status)) == ("ConversionFailed", True), message(status)
    assert not (tmp_path / "escaped").exists()
    assert triton.infer("m", {"features": np.tile(ROW, (5, 1))})["output"].tolist() == [[2, 4, 6]] * 5


def test_a_size_that_a_conversion_does_not_hold_for_gets_an_error_and_no_wrong_answer(site, triton):
    class Truncates(torch.nn.Module):
        def forward(self, x):
            return (x[:, :130] if x.shape[1] > 130 else x).sum(1, keepdim=True)

    class CentresManyRows(torch.nn.Module):
        def forward(self, features):
            return features * 2 if features.shape[0] <= 20 else features - features.mean(0)

    class TakesThree(torch.nn.Module):
        def forward(self, features):
            return features * (2 if features.shape[1] == 3 else 5)

    axes = {0: torch.export.Dim("rows", max=4), 1: torch.export.Dim("length", min=101, max=130)}
    site.bucket.put("net.pt2", exported(Truncates(), torch.ones(2, 110), dynamic_shapes=[axes]))
    uri, lengths = site.bucket.uri("net.pt2"), "axis 1 of x must be at least 101 and at most 130"
    assert "exported for at most 4" in message(site.apply("m", uri, config={"maxBatchSize": 5}))
    assert lengths in " ".join(site.publish("m", uri, config={"maxBatchSize": 4}).notes)
    assert "dynamic_batching" in triton.config("m")
    for rows, length in ((1, 101), (4, 130)):
        answer = triton.infer("m", {"x": np.ones((rows, length), np.float32)})
        assert answer["output"].tolist() == [[length]] * rows
    for length in (100, 131):
        with pytest.raises(InferenceError, match=lengths):
            triton.infer("m", {"x": np.ones((1, length), np.float32)})

    site.publish("rows", site.upload("rows", mlflow_folder(CentresManyRows())))
    assert triton.infer("rows", {"features": np.tile(ROW, (20, 1))})["output"].tolist() == [[2, 4, 6]] * 20
    with pytest.raises(InferenceError, match="must be <= 20"):
        triton.infer("rows", {"features": np.tile(ROW, (21, 1))})

    uri = site.upload("three", mlflow_folder(TakesThree(), signature=False))
    site.publish("three", uri, exampleInputs=[{"name": "features", "dataType": "FP32", "shape": [1, 3]}])
    assert triton.config("three")["input"][0]["dims"] == [3]


def test_an_exported_program_may_have_a_scalar_an_empty_axis_and_a_derived_one(site, triton):
    class Net(torch.nn.Module):
        def forward(self, past, x, factor):
            return torch.cat([past, x], 1).sum(1, keepdim=True) * factor

    rows, past, k = (torch.export.Dim(name, max=8) for name in ("rows", "past", "k"))
    arguments = torch.ones(2, 3), torch.ones(2, 7), torch.tensor(2.0)
    shapes = [{0: rows, 1: past}, {0: rows, 1: 2 * k + 1}, None]
    site.bucket.put("net.pt2", exported(Net(), *arguments, dynamic_shapes=shapes))
    site.publish("m", site.bucket.uri("net.pt2"))

    def ask(past, length):
        sizes = {"past": (1, past), "x": (1, length), "factor": (1,)}
        return triton.infer("m", {name: np.ones(size, np.float32) for name, size in sizes.items()})["output"]

    assert (ask(0, 5).tolist(), ask(8, 17).tolist()) == ([[5]], [[25]])
    with pytest.raises(InferenceError, match="axis 1 of x must be at most 17 and a multiple of 2 plus 1"):
        ask(1, 6)


def test_mlflows_torchscript_is_served_as_it_is(pipeline):
    files = mlflow_folder(None) | {"data/model.pth": torchscript_scaler(2)}
    status = pipeline.publish("m", pipeline.upload("m", files))
    assert (status.format, status.conversion) == ("torchscript", None)


def test_zipmap_outputs_become_tensors(site, triton):
    files = {"MLmodel": b"flavors: {onnx: {data: model.onnx}}", "model.onnx": graphs.ZIPMAP}
    status = site.publish("m", site.upload("m", files))
    assert "a column for each of the classes 0, 1, 2" in status.notes[0]
    assert triton.infer("m", {"x": ROW})["y"].tolist() == ROW.tolist()


def test_a_zipmap_behind_an_encoder_of_categories_needs_an_example(site, triton):
    graph = """g (string[N] colour) => (seq(map(string, float)) y) {
        x = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "blue"], zeros=0>(colour)
        y = ai.onnx.ml.ZipMap<classlabels_strings=["warm", "cold"]>(x)
    }"""
    uri = site.upload("m", {"model.onnx": graphs.onnx_file(graph, opsets='"" : 17, "ai.onnx.ml" : 3')})
    assert "Give spec.exampleInputs" in message(site.apply("m", uri))
    example = {"name": "colour", "dataType": "STRING", "shape": [2], "data": ["red", "blue"]}
    shape = site.publish("m", uri, exampleInputs=[example]).signature.inputs[0].shape
    assert triton.infer("m", {"colour": texts("blue").reshape([1] * len(shape))})["y"].tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("processor", "steps"),
    [
        (
            "MobileViT",
            "reverse the channels to BGR, divide by 255, subtract [0.0, 0.0, 0.0], divide by [1.0, 1.0, 1.0]",
        ),
        ("CLIP", "resize the shorter side to 224 (bicubic), crop the centre to 224 by 224,"),
        ("Levit", "resize and crop as LevitImageProcessor does with"),  # which enlarges the stated size
        ("Perceiver", "resize and crop as PerceiverImageProcessor does with"),  # which crops first
        ("EfficientNet", "divide by 255, subtract [0.5, 0.5, 0.5], divide by [0.25, 0.25, 0.25]"),
    ],
)
def test_the_preprocessing_is_what_the_processor_really_does(processor, steps):
    assert steps in describe(getattr(transformers, f"{processor}ImageProcessorPil")())[0]


def test_this_triton_has_no_library_that_a_text_model_could_lean_on(site):
    probe = f"import importlib.util; importlib.util.find_spec('tokenizers') or exec({FAIL_ON_LOAD!r})"
    assert "no good" in message(site.apply("m", site.upload("m", python_scaler(1, on_load=probe))))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (described("GPT2LMHeadModel"), "generates text"),
        (described("NovelModel", model_type="novel"), "NovelModel of the type novel is unknown"),
        (
            described("OursModel", auto_map={"AutoModel": "ours.OursModel"})
            | {"ours.py": b"raise SystemExit"},
            "needs its own code, which is never run",
        ),
        (described("BertModel") | {"tokenizer.json": b"{}"}, "The tokeniser does not load"),
        (
            described("BertModel") | {"modules.json": b'[{"path": "", "type": "ours.Sparse"}]'},
            "lists ours.Sparse",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_converted_is_refused_before_its_weights_are_pulled(pipeline, proxy, files, cause):
    status = pipeline.apply("m", pipeline.upload("m", files))
    assert (reason(status), cause in message(status)) == ("ConversionFailed", True), message(status)
    assert not [each for each in proxy.downloads if "safetensors" in each.path]


def test_a_trainers_state_is_neither_pulled_nor_watched(pipeline, proxy):
    state = ["optimizer.pt", "rng_state_0.pth", "training_args.bin", "pytorch_model.bin", "runs/events.json"]
    snapshots = [f"checkpoint-9/{name}" for name in ("config.json", "model.safetensors", "optimizer.pt")]
    uri = pipeline.upload("m", described("BertModel") | dict.fromkeys([*state, *snapshots], b"state"))
    assert "The checkpoint does not load" in message(pipeline.apply("m", uri))
    assert {each.path.rpartition("/m/")[2] for each in proxy.downloads} == set(described(""))
    pulled = len(proxy.downloads)
    pipeline.upload("m", {"checkpoint-10/optimizer.pt": b"state"})
    assert (reason(pipeline.again("m")), len(proxy.downloads)) == ("ConversionFailed", pulled)


def test_without_the_extra_the_message_names_it(pipeline, monkeypatch):
    monkeypatch.setattr(convert, "find_spec", lambda name: None)
    assert "Install the extra named convert" in message(
        pipeline.apply("m", pipeline.upload("m", described("BertModel")))
    )

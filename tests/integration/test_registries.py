"""What registries hold, how they are watched, and which logins they get.

The modelcars are made by olot itself. The ModelPack and KitOps manifests follow the source of modctl and kit.
"""

import base64
import gzip
import json
import os

import pytest
from backports import zstd
from olot.basics import oci_layers_on_top

from dev.proxy import Fault
from dev.samples import ask, python_scaler
from dev.stores.registry import USER, describe
from tests.support.models import UNTRIED, message, reason
from tests.support.signing import RELEASE, VERIFY, trust
from tests.support.sources import contents, noise, refused, tar_of
from tests.support.stores import *  # noqa: F403
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason
from triton_operator.limits import Limits
from triton_operator.sources.archives.layers import unpack_layers
from triton_operator.sources.archives.members import wrapper_of
from triton_operator.sources.saved_listings import SavedListings
from triton_operator.sources.store import Layer, RemoteFile

IMAGE = "application/vnd.oci.image"
KIT = "application/vnd.kitops.modelkit"
PACKINGS = {"tar": bytes, "tar+gzip": gzip.compress, "tar+zstd": zstd.compress}


def name_of(shelf):
    return shelf.uri.split("/", 3)[3]


def push(shelf, config_type, layers, config=None):
    """Each layer is (media type, content, annotations)."""
    server, name = shelf.server, name_of(shelf)
    blobs = [
        server.push_blob(name, kind, content) | {"annotations": notes} for kind, content, notes in layers
    ]
    config = server.push_blob(name, config_type, json.dumps(config or {}).encode())
    server.push_manifest(name, config=config, layers=blobs)


def push_modelpack(shelf, roles, packing, vendor="cncf", files=None):
    """Makes a layer of each file, as modctl does. Without `files`, the content of a file is its path."""
    files = files or {path: path.encode() for path in roles}
    layers = [
        (
            f"application/vnd.{vendor}.model.{role}.v1.{packing}",
            files[path] if packing == "raw" else PACKINGS[packing](tar_of({path: files[path]})),
            {f"org.{vendor}.model.filepath": path},
        )
        for path, role in roles.items()
    ]
    push(shelf, f"application/vnd.{vendor}.model.config.v1+json", layers)


def base_image(layout):
    """Writes an OCI image layout, with an index of one image that has a shell."""
    (layout / "blobs/sha256").mkdir(parents=True)

    def blob(kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        descriptor = describe(f"{IMAGE}.{kind}", content)
        (layout / "blobs" / descriptor["digest"].replace(":", "/")).write_bytes(content)
        return descriptor

    def document(kind, **fields):
        return blob(f"{kind}.v1+json", {"schemaVersion": 2, "mediaType": f"{IMAGE}.{kind}.v1+json"} | fields)

    platform, shell = {"os": "linux", "architecture": "amd64"}, blob("layer.v1.tar", tar_of({"bin/sh": b""}))
    rootfs = {"type": "layers", "diff_ids": [shell["digest"]]}
    config = blob("config.v1+json", platform | {"rootfs": rootfs, "history": [{"created_by": "test"}]})
    image = document("manifest", config=config, layers=[shell]) | {"platform": platform}
    index = document("index", manifests=[image]) | {
        "annotations": {"org.opencontainers.image.ref.name": "latest"}
    }
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [index]}))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


def test_a_modelcar_that_olot_built_is_served(pipeline, shelves, start_triton, tmp_path):
    shelf, model, layout = shelves("oci image"), tmp_path / "model", tmp_path / "layout"
    files = python_scaler(2) | {"data/table.bin": noise(1000), "model.sig": b"{}", "README.md": b"card"}
    for path, content in files.items():
        (model / path).parent.mkdir(parents=True, exist_ok=True)
        (model / path).write_bytes(content)
    base_image(layout)
    *others, card = (model / path for path in files)
    oci_layers_on_top(layout, others, card, root_dir=model, add_modelpack=True)
    shelf.server.push_layout(name_of(shelf), layout)
    assert shelf.pull() == files

    as_modelpack = json.loads((layout / "index.json").read_text())["manifests"][-1]["digest"]
    assert as_modelpack != shelf.listing()[2].revision
    assert shelf.pull(uri=f"{shelf.uri}@{as_modelpack}") == files

    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    pipeline.credentials = shelf.secret
    pipeline.publish("m", shelf.uri, **UNTRIED)
    assert ask(triton, "m") == 2


def test_the_config_tells_an_image_with_titles_from_files_with_an_images_media_types(shelves):
    shelf, packed = shelves("oci image"), tar_of({"models/a": b"a", "etc/b": b"b"})
    titled = [(f"{IMAGE}.layer.v1.tar", packed, {"org.opencontainers.image.title": name}) for name in "xy"]
    push(shelf, f"{IMAGE}.config.v1+json", titled)
    assert shelf.pull() == {"x": packed, "y": packed}
    rootfs = {"type": "layers", "diff_ids": [describe("", packed)["digest"]] * 2}
    push(shelf, f"{IMAGE}.config.v1+json", titled, {"rootfs": rootfs})
    assert shelf.pull() == {"a": b"a"}


def test_what_oras_pushed_stays_files_and_folders_beside_a_real_image_config(shelves):
    """Such a config lets Kubernetes mount the artifact as an image volume."""
    shelf, packed = shelves("oci artifact"), tar_of({"net/a": b"a"})

    def pulled(layers, diff_ids):
        layers = [(f"{IMAGE}.layer.v1.tar", content, notes) for content, notes in layers]
        rootfs = {"type": "layers", "diff_ids": [describe("", packed)["digest"]] * diff_ids}
        push(shelf, f"{IMAGE}.config.v1+json", layers, {"rootfs": rootfs})
        return shelf.pull()

    def titled(name):
        return {"org.opencontainers.image.title": name}

    assert pulled([(packed, titled("model.tar"))], 1) == {"a": b"a"}
    assert pulled([(b"x", titled("x")), (b"y", titled("y"))], 1) == {"x": b"x", "y": b"y"}
    folder = titled("net") | {"io.deis.oras.content.unpack": "true"}
    assert pulled([(packed, folder), (b"x", titled("x"))], 2) == {"net/a": b"a", "x": b"x"}


def unpacked(tmp_path, tars, cancel):
    """Unpacks tar files as the weights of a ModelPack."""
    files = []
    for number, content in enumerate(tars):
        (tmp_path / str(number)).write_bytes(content)
        files.append(RemoteFile(str(number), "", len(content), "", layer=Layer("folder", weights=True)))
    source = Source(uri="oci://r.test/m")
    return contents(unpack_layers(tmp_path, files, tmp_path / "model", source, Limits(), cancel))


def test_layers_are_open_one_at_a_time(tmp_path):
    """modctl makes a layer of each file, so there may be more layers than a process may have open files."""
    files, counts = {f"f{number}": b"%d" % number for number in range(20)}, set()

    class Counting(Cancellation):
        def check(self):
            targets = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
            counts.add(sum(os.path.dirname(target) == str(tmp_path) for target in targets))

    tars = [zstd.compress(tar_of({name: content})) for name, content in files.items()]
    assert unpacked(tmp_path, tars, Counting()) == files
    assert max(counts) == 1


def test_a_name_that_is_far_too_deep_is_refused_without_walking_it(tmp_path):
    name = "a/" * 1000 + "model.onnx"
    assert wrapper_of([name], ()).count("/") < 100
    with refused(Reason.INVALID_ARTIFACT, "deeper than"):
        unpacked(tmp_path, [tar_of({name: b"w"})], Cancellation())


def test_an_image_may_be_compressed_with_zstd_in_several_frames(shelves):
    shelf, files = shelves("oci image"), {"a": noise(300_000), "b": b"b"}
    packed = tar_of({f"models/{name}": content for name, content in files.items()})
    frames = zstd.compress(packed[:100_000]) + zstd.compress(packed[100_000:])
    push(shelf, f"{IMAGE}.config.v1+json", [(f"{IMAGE}.layer.v1.tar+zstd", frames, {})])
    assert shelf.pull() == files
    skippable = b"\x50\x2a\x4d\x18" + (4).to_bytes(4, "little") + len(frames).to_bytes(4, "little")
    push(shelf, f"{IMAGE}.config.v1+json", [(f"{IMAGE}.layer.v1.tar+zstd", skippable + frames, {})])
    assert shelf.pull() == files
    for damaged in (frames[:-9000], frames[:4] + noise(1000)):
        push(shelf, f"{IMAGE}.config.v1+json", [(f"{IMAGE}.layer.v1.tar+zstd", damaged, {})])
        with refused(Reason.INVALID_ARTIFACT, "cannot be unpacked"):
            shelf.pull()


@pytest.mark.parametrize(
    ("packing", "vendor"), [("raw", "cncf"), ("tar", "cnai"), ("tar+gzip", "cncf"), ("tar+zstd", "cncf")]
)
def test_a_modelpack_gives_all_but_its_datasets(shelves, packing, vendor):
    shelf = shelves("oci artifact")
    # modctl takes a role from a file's suffix, so Triton's config is code and its labels are docs.
    roles = {
        "1/model.onnx": "weight",
        "1/a.json": "weight.config",
        "config.pbtxt": "code",
        "labels.txt": "doc",
    }
    roles["model.sig"] = "code"
    push_modelpack(shelf, roles | {"train.csv": "dataset"}, packing, vendor)
    assert shelf.pull() == {path: path.encode() for path in roles}
    assert len({asked.path for asked in shelf.proxy.requests if "/blobs/" in asked.path}) == len(roles)
    assert set(shelf.pull(include=["1", "*.csv"])) == {"1/model.onnx", "1/a.json", "train.csv"}


@pytest.mark.parametrize("packing", ["raw", "tar"])
def test_of_a_packed_project_the_models_folder_is_taken(shelves, packing):
    shelf = shelves("oci artifact")
    roles = {"net/model.onnx": "weight", "net/labels.txt": "doc", "README.md": "doc", "src/model.py": "code"}
    push_modelpack(shelf, roles, packing)
    assert set(shelf.pull()) == {"model.onnx", "labels.txt"}
    push_modelpack(shelf, {"net/model.onnx": "weight", "model.py": "code"}, packing)
    assert set(shelf.pull()) == {"net/model.onnx", "model.py"}
    assert set(shelf.pull(exclude=["model.py"])) == {"model.onnx"}
    push_modelpack(shelf, {"net/a.json": "weight.config", "1/model.plan": "code"}, packing)
    assert set(shelf.pull()) == {"net/a.json", "1/model.plan"}


@pytest.mark.slow
@pytest.mark.parametrize(("packing", "folder"), [("raw", ""), ("tar+zstd", "net/")])
def test_a_signed_modelpack_is_verified_with_its_dataset(pipeline, shelves, packing, folder):
    shelf = shelves("oci artifact")
    pipeline.credentials = shelf.secret
    trust(pipeline, release=RELEASE)
    signed = RELEASE.sign(python_scaler(2) | {"weights.bin": b"w", "train.csv": b"1"})

    def after(files):
        files = {folder + path: content for path, content in files.items()}
        roles = dict.fromkeys(files, "code") | {
            f"{folder}weights.bin": "weight",
            f"{folder}train.csv": "dataset",
        }
        push_modelpack(shelf, roles, packing, files=files)
        return pipeline.apply("m", shelf.uri, source=VERIFY)

    tampered = after(signed | {"weights.bin": b"x"})
    assert (reason(tampered), "weights.bin" in message(tampered)) == ("SignatureInvalid", True)
    assert reason(after(signed)) == "Succeeded"


def test_a_modelkit_is_pulled_whole_or_refused(shelves):
    shelf, config = shelves("oci artifact"), f"{KIT}.config.v1+json"

    def layer(role, members):
        return f"{KIT}.{role}.v1.tar", tar_of(members), {}

    model, part = (
        layer("model", {"net": None, "net/w.onnx": b"w"}),
        layer("modelpart", {"net": None, "net/p": b"p"}),
    )
    code, data = layer("code", {"model.py": b"c"}), layer("dataset", {"table.json": b"d"})
    kitfile = {"model": {"path": "net/w.onnx", "digest": describe("", model[1])["digest"]}}
    push(shelf, config, [model, part, data, layer("docs", {"docs": None, "docs/a.md": b""})], kitfile)
    assert shelf.pull() == {"w.onnx": b"w", "p": b"p"}
    push(shelf, config, [code, data], {"code": [{"path": "."}]})
    assert shelf.pull() == {"model.py": b"c", "table.json": b"d"}

    push(shelf, config, [part], {"model": {"path": "r.test/base:v1"}})
    with refused(Reason.INVALID_ARTIFACT, "refers to 'r.test/base:v1'"):
        shelf.pull()
    push(shelf, config, [model, code], {"model": {"path": "a/net"}, "code": [{"path": "model.py"}]})
    with refused(Reason.INVALID_ARTIFACT, "current release of kit"):
        shelf.pull()


def test_each_matching_login_is_tried_and_no_other_is_sent(shelves):
    shelf = shelves("oci artifact")
    shelf.put({"a": b"a"})
    server, host = shelf.server, shelf.uri.split("/")[2]
    google = {"username": "_json_key", "password": '{\n  "type": "service_account"\n}'}
    server.actions |= {"idle:1": [], "_json_key:" + google["password"]: ["pull"]}
    auths = {
        f"{host}/others": {"username": USER, "password": server.password},
        f"{host}/models/": {"username": "revoked", "password": "1"},
        f"{host}/models": {"username": "idle", "password": "1"},
        host.replace("127", "*", 1): google,
    }
    shelf.secret = {".dockerconfigjson": json.dumps({"auths": auths})}
    server.requests.clear()
    assert shelf.pull() == {"a": b"a"}
    sent = dict.fromkeys(asked.headers["authorization"].removeprefix("Basic ") for asked in server.requests)
    assert [base64.b64decode(each).partition(b":")[0] for each in sent] == [b"revoked", b"idle", b"_json_key"]
    with refused(Reason.SOURCE_NOT_FOUND):
        shelf.pull(uri=f"{shelf.uri}absent")


def requests_of_a_check(pipeline, shelf, version):
    """Restarts the operator, and returns the methods of the requests that its first check makes."""
    pipeline.restart()
    shelf.proxy.requests.clear()
    status = pipeline.again("m")
    assert (reason(status), status.version) == ("Succeeded", version)
    return [asked.method for asked in shelf.proxy.requests if "authorization" in asked.headers]


def test_a_tag_is_watched_with_head_where_the_registry_names_the_digest(pipeline, shelves):
    shelf = shelves("oci image")
    pipeline.credentials = shelf.secret
    shelf.put(python_scaler(2))
    pipeline.publish("m", shelf.uri)
    assert requests_of_a_check(pipeline, shelf, 1) == ["HEAD"]
    shelf.put(python_scaler(3))
    assert "GET" in requests_of_a_check(pipeline, shelf, 2)
    assert requests_of_a_check(pipeline, shelf, 2) == ["HEAD"]

    # The index is then read, but not the image's manifest.
    shelf.proxy.inject(Fault(405), when=lambda asked: asked.method == "HEAD")
    assert requests_of_a_check(pipeline, shelf, 2) == ["GET"]
    shelf.proxy.inject(Fault(reply_headers={"docker-content-digest": None}))
    assert requests_of_a_check(pipeline, shelf, 2) == ["HEAD", "GET"]
    shelf.put(python_scaler(4))
    requests_of_a_check(pipeline, shelf, 3)

    pipeline.credentials = shelf.wrong_secret
    assert reason(pipeline.again("m"), "SourceAvailable") == "AccessDenied"


@pytest.mark.parametrize("kind", ["oci artifact", "hf"])
def test_a_served_digest_or_commit_is_asked_for_again_only_to_repair_it(pipeline, shelves, kind):
    shelf, weights = shelves(kind), noise(1000)
    pipeline.credentials = shelf.secret
    shelf.put(python_scaler(2) | {"weights.bin": weights})
    pinned = f"{shelf.uri}@{shelf.listing()[2].revision}"
    pipeline.publish("m", pinned)
    requests_of_a_check(pipeline, shelf, 1)
    assert shelf.proxy.requests == []

    (pipeline.repository / "m/1/weights.bin").unlink()
    assert set(requests_of_a_check(pipeline, shelf, 1)) == {"GET"}
    assert (pipeline.repository / "m/1/weights.bin").read_bytes() == weights

    # The volume of an earlier release has no saved listing, and a damaged one counts as none.
    saved = pipeline.root / ".triton-operator/listings/m/source.json"
    for lose in (saved.unlink, lambda: saved.write_text("[")):
        lose()
        assert requests_of_a_check(pipeline, shelf, 1) != []
        assert requests_of_a_check(pipeline, shelf, 1) == []

    pipeline.publish("m", pinned, source={"exclude": ["*.bin"]})
    assert not (pipeline.repository / "m/2/weights.bin").exists()
    pipeline.delete("m")
    assert not saved.parent.exists()


def test_a_branch_whose_name_looks_like_a_commit_is_watched(shelves, tmp_path):
    shelf, branch, saved = shelves("hf"), "ab" * 20, SavedListings(tmp_path / "listings", "a/m")
    for content in (b"1", b"2"):
        commit = shelf.put({"a": content}, branch)
        source, access, _ = shelf.listing(uri=f"{shelf.uri}@{branch}")
        assert saved.list_source("source", source, access, Limits(), Cancellation()).revision == commit


def test_a_saved_listing_is_not_for_another_resource_nor_for_a_requested_check(shelves, tmp_path):
    shelf = shelves("hf")
    source, access, listing = shelf.listing(uri=f"{shelf.uri}@{shelf.put({'a': b'a'})}")

    def listed(owner, refresh=False):
        saved = SavedListings(tmp_path / "listings", owner, refresh)
        return saved.list_source("source", source, access, Limits(), Cancellation())

    assert listed("a/m") == listing
    shelf.server.token = "hf_replaced"
    assert listed("a/m") == listing
    for owner, refresh in (("b/m", False), ("a/m", True)):
        with refused(Reason.ACCESS_DENIED):
            listed(owner, refresh)

"""TritonModels and their Secrets, read from files instead of a cluster."""

import base64
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from triton_operator.api import uri
from triton_operator.api.base import ApiModel
from triton_operator.api.documents import Document, DocumentError, read_documents
from triton_operator.api.resource import API_VERSION, GROUP, KIND, TritonModel
from triton_operator.api.secret import Secret
from triton_operator.modelconfig import from_spec
from triton_operator.modelconfig.problems import OverrideError

SUFFIXES = (".yaml", ".yml", ".json")
STDIN = Path("-")

_Model = TypeVar("_Model", bound=BaseModel)
_ADVICE = {
    "extra_forbidden": "unknown field; check its spelling, case and indentation",
    "missing": "is required",
    "string_type": "must be text; put it in quotes, since YAML reads y, n, on, off and numbers otherwise",
}
_FORMS = {
    "interval": "a duration such as 30s, 5m or 1h30m",
    "modelName": "ASCII letters, digits, '_', '.' and '-', not starting with '.' or '-'",
    "name": "lower-case ASCII letters and digits, with '-' or '.' between them",
    "sha256": "64 hexadecimal digits",
}


class ManifestError(Exception):
    """Invalid manifests. The message has a `file:line: field: problem` line for each, and quotes no Secret."""


@dataclass(frozen=True)
class Manifests:
    """The resources that some files hold."""

    models: list[TritonModel] = field(default_factory=list)
    secrets: dict[tuple[str, str], Secret] = field(default_factory=dict)
    """The Secrets, by namespace and name."""
    documents: dict[tuple[str, str, str], Document] = field(default_factory=dict, repr=False, compare=False)
    """The document of each resource, by kind, namespace and name."""
    local_sources: bool = field(default=False, compare=False)
    """Whether source.uri may be a local path."""

    def document_of(self, model: TritonModel) -> Document:
        return self.documents[KIND, model.metadata.namespace, model.metadata.name]


class _SecretMetadata(ApiModel, extra="ignore"):
    name: str
    namespace: str = "default"
    annotations: dict[str, str] = {}


class _Secret(ApiModel, extra="ignore"):
    metadata: _SecretMetadata
    data: dict[str, str] = {}
    string_data: dict[str, str] = {}


def load_manifests(paths: Sequence[Path]) -> Manifests:
    """Reads files, the manifests directly inside folders, and `-` for standard input. A source may be a local path."""
    manifests, problems = read_manifests(paths, local_sources=True)
    if problems:
        raise ManifestError("\n".join(problems))
    return manifests


def read_manifests(paths: Sequence[Path], *, local_sources: bool = False) -> tuple[Manifests, list[str]]:
    """Returns the valid resources, and a message for each problem of the others."""
    manifests, problems = Manifests(local_sources=local_sources), []
    for path in dict.fromkeys(paths):
        try:
            files = manifest_files(path) if path != STDIN and path.is_dir() else [path]
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
            continue
        if not files:
            problems.append(f"{path}: this folder has no file that ends in {', '.join(SUFFIXES)}")
        for file in files:
            problems += _read_file(file, manifests)
    return manifests, problems


def manifest_files(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and not path.is_dir())
    return sorted(path for path in files if not path.name.startswith("."))


def _read_file(file: Path, manifests: Manifests) -> Iterator[str]:
    try:
        content, name = (sys.stdin.buffer.read(), "<stdin>") if file == STDIN else (file.read_bytes(), file)
        for document in read_documents(content, str(name)):
            yield from _add(document, manifests)
    except OSError as error:
        yield f"{file}: {error.strerror}"
    except DocumentError as error:
        yield str(error)


def _add(document: Document, manifests: Manifests) -> Iterator[str]:
    value = document.value
    if isinstance(value, list):
        for index in range(len(value)):
            yield from _add(document.child(index), manifests)
    elif isinstance(value, dict) and str(value.get("kind")).endswith("List") and "items" in value:
        yield from _add(document.child("items"), manifests)
    elif isinstance(value, dict):
        try:
            _add_resource(document, manifests)
        except ManifestError as error:
            yield from error.args
    elif value is not None:
        yield document.complaint((), "expected a resource, with apiVersion, kind and metadata")


def _add_resource(document: Document, manifests: Manifests) -> None:
    kind, api_version = document.value.get("kind"), str(document.value.get("apiVersion", ""))
    group = api_version.rpartition("/")[0]
    if kind is None and document.value.keys() & {"apiVersion", "metadata", "spec"}:
        raise ManifestError(document.complaint(("kind",), "is required"))
    if group == GROUP or str(kind).lower() == KIND.lower():
        _require(document, kind=KIND, apiVersion=API_VERSION)
        model = _model(_with_absolute_source(document, allowed=manifests.local_sources))
        _register((KIND, model.metadata.namespace, model.metadata.name), document, manifests)
        manifests.models.append(model)
    elif kind == "Secret" and "." not in group:  # other projects have a kind of this name too
        _require(document, apiVersion="v1")
        secret = _validated(_Secret, document)
        namespace, name = secret.metadata.namespace, secret.metadata.name
        data = {key: _decoded(document, key, text) for key, text in secret.data.items()} | secret.string_data
        _register((kind, namespace, name), document, manifests)
        manifests.secrets[namespace, name] = Secret(name, data, secret.metadata.annotations)


def _require(document: Document, **expected: str) -> None:
    for name, value in expected.items():
        if document.value.get(name) != value:
            raise ManifestError(document.complaint((name,), f"must be {value}"))


def _register(key: tuple[str, str, str], document: Document, manifests: Manifests) -> None:
    here = ("metadata", "name")
    first = manifests.documents.setdefault(key, document)
    if first is not document:
        problem = f"{key[0]} {key[1]}/{key[2]} is already defined at {first.place(here)}; keep one"
        raise ManifestError(document.complaint(here, problem))


def _with_absolute_source(document: Document, *, allowed: bool) -> Document:
    """Rewrites a local path in source.uri as a file:// URI. A relative path starts at the manifest's folder."""
    match document.value:
        case {"spec": {"source": {"uri": str(written)} as source} as spec} if re.match(
            uri.LOCAL_PATTERN, written
        ):
            if not allowed:
                raise ManifestError(document.complaint(("spec", "source", "uri"), uri.NOT_LOCAL))
            # A manifest that is not a file came through a pipe.
            folder = os.path.dirname(document.file) if os.path.isfile(document.file) else ""
            path = Path(folder, os.path.expanduser(written.removeprefix(uri.LOCAL)))
            # A link to a file keeps its own name, which may say what the file is.
            real = (
                os.path.realpath(path)
                if os.path.isdir(path)
                else Path(os.path.realpath(path.parent), path.name)
            )
            source = source | {"uri": f"{uri.LOCAL}{real}"}
            return replace(document, value=document.value | {"spec": spec | {"source": source}})
    return document


def _model(document: Document) -> TritonModel:
    spec, problems = document.value.get("spec"), []
    if isinstance(spec, dict) and isinstance(spec.get("config"), dict):
        try:
            from_spec(spec["config"])
        except OverrideError as error:
            problems.append(document.complaint(("spec", "config", *error.problem.path), error.problem.text))
    try:
        model = _validated(TritonModel, document)
    except ManifestError as error:
        raise ManifestError(*error.args, *problems) from None
    if problems:
        raise ManifestError(*problems)
    return model


def _validated(model: type[_Model], document: Document) -> _Model:
    value = document.value
    if isinstance(metadata := value.get("metadata"), dict) and metadata.get("namespace") == "":
        value = value | {"metadata": metadata | {"namespace": "default"}}
    try:
        # As strict as the API server, which takes neither "3" for 3 nor model_name for modelName.
        return model.model_validate_json(json.dumps(value), strict=True, by_name=False)
    except ValidationError as error:
        problems = [document.complaint(each["loc"], _problem(each)) for each in error.errors()]
        raise ManifestError(*problems) from None


def _problem(error: ErrorDetails) -> str:
    if error["type"] == "string_pattern_mismatch" and error["loc"][-1] in _FORMS:
        return f"must be {_FORMS[str(error['loc'][-1])]}"
    return _ADVICE.get(error["type"]) or error["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _decoded(document: Document, key: str, text: str) -> str:
    try:
        content = base64.b64decode(re.sub("[\r\n]", "", text), validate=True)
    except ValueError:
        problem = "is not base64; encode it, or move it to stringData"
        raise ManifestError(document.complaint(("data", key), problem)) from None
    # An unrelated Secret in the same file may hold binary data.
    return content.decode(errors="replace")

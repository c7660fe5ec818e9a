"""The spec of a TritonModel: the model that a user asks to have served."""

import re
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from triton_operator.api import duration
from triton_operator.api import uri as uris
from triton_operator.api.base import ApiModel, cel
from triton_operator.api.evaluation import Evaluation
from triton_operator.api.secret import SecretRef
from triton_operator.api.tensors import ModelTest, Tensor
from triton_operator.errors import Reason, StallingError

# Triton aborts on a version folder that overflows its integer. This leaves room for timestamps.
MAX_VERSION = 10**15
MODEL_NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9._-]*$"
MAX_MODEL_NAME = 240
MODEL_NAME_RULE = f"at most {MAX_MODEL_NAME} letters, digits and ._- other than 'stats'"
DEFAULT_POOL = "default"
# Short enough for the name of the pool's Service.
POOL_PATTERN = r"^[a-z0-9]([-a-z0-9]{0,18}[a-z0-9])?$"

RELEASE_FIELDS = ("evaluation", "approval", "approved")
"""The fields of a spec that decide whether a change is published, and have no say in what it is."""

_NEEDS_SOURCE = "source is required, except for an ensemble defined by config.ensembleScheduling"
# As it may be pasted: without its prefix, as b3sum prints it, or with the line break of a YAML block.
_DIGEST = r"^\s*(?:blake3:)?([0-9a-fA-F]{64})\s*$"
_WRONG_DIGEST = "digest must be blake3: and 64 hexadecimal digits, as in status.sourceDigest"
_UNNAMED_PROMPT = "each prompt needs a name"
_INTERVAL_TOO_SHORT = "interval must be at least 1s"


def is_model_name(name: str) -> bool:
    # "stats" is one of Triton's routes.
    return bool(re.fullmatch(MODEL_NAME_PATTERN, name)) and len(name) <= MAX_MODEL_NAME and name != "stats"


def check_model_name(name: str) -> None:
    if not is_model_name(name):
        raise StallingError(
            Reason.INVALID_CONFIG,
            f"Triton cannot serve a model named {name!r}. "
            f"Re-create the resource with a spec.modelName of {MODEL_NAME_RULE}.",
        )


class Format(StrEnum):
    # The registry of formats: each value names its file in formats/.
    TORCHSCRIPT = "torchscript"
    PYTORCH = "pytorch"
    ONNX = "onnx"
    PYTHON = "python"
    PYFUNC = "pyfunc"
    TEXT = "text"
    IMAGE = "image"
    TABLE = "table"
    TORCH_AOTI = "torch_aoti"
    TENSORRT = "tensorrt"
    CUSTOM = "custom"
    ENSEMBLE = "ensemble"
    OTHER = "other"


class ModelTask(StrEnum):
    # Each task of a checkpoint has an entry in conversion/tasks/registry.py.
    EMBEDDING = "Embedding"
    TEXT_CLASSIFICATION = "TextClassification"
    TOKEN_CLASSIFICATION = "TokenClassification"
    IMAGE_CLASSIFICATION = "ImageClassification"
    IMAGE_EMBEDDING = "ImageEmbedding"
    TABULAR_CLASSIFICATION = "TabularClassification"
    TABULAR_REGRESSION = "TabularRegression"
    TENSORS = "Tensors"


class Versioning(StrEnum):
    AUTO = "Auto"
    SOURCE = "Source"


class Check(StrEnum):
    DETERMINISM = "Determinism"
    BATCHING = "Batching"
    RUN = "Run"
    CONFIG = "Config"
    FINITE = "Finite"
    TRIAL = "Trial"


class Verify(ApiModel):
    secret_ref: SecretRef
    """A Secret in this namespace whose entries that end in .pub are the trusted public keys. With key, only that entry is."""  # noqa: E501


class Source(ApiModel):
    # For a `pattern`, the API server's message would be the regular expression.
    uri: str = Field(
        max_length=uris.MAX_LENGTH,
        json_schema_extra=cel(
            (f"!self.matches(r'{uris.LOCAL_PATTERN}')", uris.NOT_LOCAL),
            (f"self.matches(r'{uris.LOCAL_PATTERN}|{uris.PATTERN}')", uris.WRONG_FORM),
        ),
    )
    """One file, an archive or a folder: s3://BUCKET/KEY, hf://ORG/NAME[@REVISION][/PATH], https://HOST/PATH, oci://REGISTRY/NAME:TAG, gs://BUCKET/KEY or az://ACCOUNT/CONTAINER/KEY. Or a model in MLflow's registry: models:/NAME@ALIAS or models:/NAME/VERSION. Never percent-decoded, except as the URL of a web server. The commands sync and render also take a local path."""  # noqa: E501
    secret_ref: SecretRef | None = None
    """A Secret in this namespace with the credentials. Without a Secret, the operator's identity is used if the administrator shares it."""  # noqa: E501
    endpoint: str | None = Field(default=None, max_length=2048)
    """The store's or MLflow's address. Defaults to the endpoint in the Secret, and then to the operator's."""
    region: str | None = Field(default=None, max_length=64)
    """An S3 bucket's region. Defaults to the region in the Secret, and then to the operator's region."""
    version_id: str | None = None
    """Pins a single object to one of its versions in S3 or Azure, or generations in GCS."""
    requester_pays: bool | None = None
    """Accepts the charges of an S3 bucket whose readers pay."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    """The SHA-256 that a single object or archive must have."""
    digest: str | None = Field(
        default=None, max_length=128, json_schema_extra=cel((f"self.matches(r'{_DIGEST}')", _WRONG_DIGEST))
    )
    """The digest that the pulled files must have, in whatever store they lie. Copy it from status.sourceDigest."""
    verify: Verify | None = None
    """Requires that the source has a valid OpenSSF model.sig at its top, or beside it if it is a single file."""
    include: list[str] = []
    """Globs over paths below a prefix. If given, only matching files are pulled."""
    exclude: list[str] = []
    """Globs over paths below a prefix. Matching files are not pulled."""

    @field_validator("uri")
    @classmethod
    def _has_a_known_form(cls, uri: str) -> str:
        if not (re.fullmatch(uris.PATTERN, uri, re.ASCII) or uri.startswith(f"{uris.LOCAL}/")):
            raise ValueError(uris.WRONG_FORM)
        return uri

    @field_validator("digest")
    @classmethod
    def _as_the_status_spells_it(cls, digest: str | None) -> str | None:
        if digest is None:
            return None
        if not (match := re.fullmatch(_DIGEST, digest, re.ASCII)):
            raise ValueError(_WRONG_DIGEST)
        return f"blake3:{match[1].lower()}"

    @property
    def is_local(self) -> bool:
        return self.uri.startswith(uris.LOCAL)

    @property
    def scheme(self) -> str:
        return self.uri.partition(":")[0].replace("as", "az")

    @property
    def bucket(self) -> str:
        """The URI's bucket, or what stands for one: ACCOUNT/CONTAINER, a repository, a model or a web server."""
        return self._split()[0]

    @property
    def key(self) -> str:
        """The part of the URI after the bucket. For a model in a registry, it is the alias or the version."""
        return self._split()[1]

    @property
    def in_registry(self) -> bool:
        """Whether the URI names a model in MLflow's registry, which says where the files are."""
        return self.uri.startswith(uris.REGISTRY)

    @property
    def is_alias(self) -> bool:
        return self.in_registry and self.uri.count("/") == 1

    @property
    def server(self) -> tuple[str, str]:
        """Identifies the server that is read from. The name of a bucket or a Hub repository is no part of it."""
        return self.scheme, "" if self.scheme in ("s3", "gs", "hf") else self.bucket.partition("/")[0]

    @property
    def shown(self) -> str:
        """The URI as messages may quote it, without a password or a signature."""
        return uris.shown(self.uri).removeprefix(uris.LOCAL)

    def _split(self) -> tuple[str, str]:
        if self.in_registry:
            name, _, selector = self.uri.removeprefix(uris.REGISTRY).rpartition("@" if self.is_alias else "/")
            return name, selector
        shapes = {"az": r"[^/]+/[^/]+", "hf": r"[^/]+/[^/@:]+", "oci": r"[^/]+/[^@:]+", "file": ""}
        match = re.match(rf"(?s)\w+://({shapes.get(self.scheme, r'[^/?#]+')})/?(.*)", self.uri)
        assert match
        return match[1], match[2]


class Spec(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel(
            ("has(self.source) || (has(self.config) && has(self.config.ensembleScheduling))", _NEEDS_SOURCE),
            (
                "has(self.modelName) == has(oldSelf.modelName)"
                " && (!has(self.modelName) || self.modelName == oldSelf.modelName)",
                "modelName is immutable",
            ),
        )
    )

    source: Source | None = None
    """Where the model's files are. Only an ensemble may have none."""
    model_name: str | None = Field(default=None, pattern=MODEL_NAME_PATTERN, max_length=MAX_MODEL_NAME)
    """The name in Triton. Defaults to metadata.name. Immutable."""
    version: Annotated[int, Field(ge=1, le=MAX_VERSION)] | None = None
    """Publishes under this number and retires higher ones. Unset, new content gets the next number."""
    versioning: Versioning = Versioning.AUTO
    """Auto gives new content the next number, unless the source names its own numbered folder. Source keeps the source's numbered folders as they are, like Triton's own s3://."""  # noqa: E501
    retain_versions: int = Field(default=2, ge=1, le=100)
    """How many versions stay in the repository and are served, and how many revisions can be restored."""
    pools: Annotated[list[Annotated[str, Field(pattern=POOL_PATTERN)]], Field(max_length=32)] | None = None
    """The pools of replicas that serve the model. If unset, the default pool serves it, as does each pool with takesEveryModel."""  # noqa: E501
    format: Format | None = None
    """The model's format. Detected from its files if unset."""
    task: ModelTask | None = None
    """What a transformers checkpoint or a tabular model is served for. Detected from its files if unset. Tensors serves the model's own inputs and outputs."""  # noqa: E501
    prompts: dict[str, Annotated[str, Field(max_length=4096)]] = Field(
        default={}, max_length=32, json_schema_extra=cel(("!('' in self)", _UNNAMED_PROMPT))
    )
    """For an embedding model, texts by name that add to or replace the checkpoint's prompts. A request chooses one with prompt_name, and it is put before the text."""  # noqa: E501
    precision: Literal["FP32", "FP16"] = "FP32"
    """What a converted checkpoint or torch program computes in. FP16 is faster on a GPU. Inputs and outputs keep their types."""  # noqa: E501
    accept_stock_class: bool = False
    """Serves a checkpoint that names code or settings of its own with transformers' class of the same name, which may answer otherwise. The checkpoint's code is never run."""  # noqa: E501
    requirements: list[Annotated[str, Field(max_length=1000)]] = Field(default=[], max_length=256)
    """The packages that a Python or pyfunc model imports, such as scipy==1.14.1. Their wheels come from the administrator's index."""  # noqa: E501
    requirements_file: str | None = Field(default=None, max_length=1024)
    """The path of a requirements file in the source. For a package that both name, spec.requirements holds."""
    example_inputs: list[Tensor] = Field(default=[], max_length=64)
    """Inputs to run the model on, where the file does not reveal them. Named as forward's arguments, or in their order."""  # noqa: E501
    dynamic_batching: bool | None = None
    """Whether Triton batches across requests. If unset, batching is on for the models in which inspection finds the rows independent."""  # noqa: E501
    config: dict[str, Any] | None = None
    """Triton's ModelConfig in camelCase, merged over the generated or bundled config."""
    tests: list[ModelTest] = Field(default=[], max_length=64)
    """Requests with expected answers. A change that fails one is refused."""
    evaluation: Evaluation | None = None
    """Data on which a change and the served version are measured in the trial. A change that misses a bound is refused."""  # noqa: E501
    approval: Literal["Automatic", "Manual"] = "Automatic"
    """With Manual, a change that has passed every check waits as status.candidate until spec.approved names it."""
    approved: str | None = Field(default=None, max_length=64)
    """The status.candidate.id of the change to publish. It releases no other change."""
    skip_checks: list[Check] = []
    """Checks to leave out: Determinism, Batching (trust the config), Run (never execute the model in the operator), Config (do not validate it), Finite (NaN or infinity is a legitimate answer), Trial (do not load it under another name first)."""  # noqa: E501
    rollback_to: Annotated[int, Field(ge=1)] | None = None
    """A revision from status.history. While set, its files and config are served from the volume, whatever the source holds."""  # noqa: E501
    allow_breaking_changes: bool = False
    """Allows a change that existing clients would not survive: other tensors, or a converted model's labels or preprocessing."""  # noqa: E501
    interval: str = Field(
        default="5m",
        pattern=duration.PATTERN,
        max_length=32,
        json_schema_extra=cel(("duration(self) >= duration('1s')", _INTERVAL_TOO_SHORT)),
    )
    """How often the source and the volume are checked, such as 30s or 1h."""
    progress_deadline: str = Field(default="10m", pattern=duration.PATTERN, max_length=32)
    """How long failures may be retried before the model is reported as Stalled. The retries go on."""
    suspend: bool = False
    """Stops reconciling. Deletion still proceeds."""
    deletion_policy: Literal["Delete", "Retain"] = "Delete"
    """Whether deleting the resource removes the model, or leaves its files unowned."""

    @property
    def keys_secret(self) -> SecretRef | None:
        """The Secret with the public keys of which one must have signed the source."""
        return self.source.verify.secret_ref if self.source and self.source.verify else None

    @property
    def keeps_source_versions(self) -> bool:
        return self.versioning is Versioning.SOURCE

    @property
    def leaves_format_open(self) -> bool:
        """Whether the operator may convert the source. It may not if the spec names a format, a backend or a file."""
        chosen = {"backend", "platform", "defaultModelFilename", "default_model_filename"} & (
            self.config or {}
        ).keys()
        return self.format in (None, Format.TEXT, Format.IMAGE, Format.TABLE) and not chosen

    @property
    def versions_kept(self) -> int:
        """How many versions stay in the repository when the source holds a single version."""
        return 1 if self.keeps_source_versions else self.retain_versions

    @property
    def tests_in_force(self) -> list[ModelTest]:
        """The tests to run. A rollback has none, because spec.tests was written for the model in the source."""
        return [] if self.rollback_to else self.tests

    @property
    def first_test_inputs(self) -> list[Tensor]:
        """The inputs of the first test that has no file and no row. They can stand in for spec.exampleInputs."""
        return next(
            (each.in_tensors().inputs for each in self.tests if not each.named_file and each.row is None), []
        )

    def approves(self, candidate: str) -> bool:
        """Says whether the change with this ID may be published."""
        return self.approval == "Automatic" or (self.approved or "").strip() == candidate

    def source_of(self, uri: str) -> Source:
        """Returns a Source for another URI, such as a test's file, with this source's endpoint and credentials."""
        shared = (
            self.source.model_dump(include={"secret_ref", "endpoint", "region", "requester_pays"})
            if self.source
            else {}
        )
        if self.source and self.source.in_registry:
            shared["endpoint"] = None  # it is the registry's
        return Source(uri=uri, **shared)

    @field_validator("prompts")
    @classmethod
    def _prompts_have_names(cls, prompts: dict[str, str]) -> dict[str, str]:
        if "" in prompts:
            raise ValueError(_UNNAMED_PROMPT)
        return prompts

    @field_validator("interval")
    @classmethod
    def _interval_is_sane(cls, interval: str) -> str:
        if duration.seconds(interval) < 1:
            raise ValueError(_INTERVAL_TOO_SHORT)
        return interval

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.source is None and "ensembleScheduling" not in (self.config or {}):
            raise ValueError(_NEEDS_SOURCE)
        return self

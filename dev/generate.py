"""Writes the files that are derived from others: `make generate`."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dev import ROOT
from triton_operator.api.crd import build_crd, render_crd

Schema = dict[str, Any]

REFERENCE_INTRODUCTION = """\
<!-- Written by `make generate` from the CRD's schema. Edit operator/triton_operator/api/ instead. -->

# TritonModel reference

A `TritonModel` asks the operator to serve one model. It is namespaced, and its short name is `tm`.
For a traced TorchScript or ONNX model, `source` is all that you need to set:

```yaml
apiVersion: {api_version}
kind: TritonModel
metadata:
  name: sentiment
spec:
  source:
    uri: s3://models/sentiment/model.pt
    secretRef:
      name: minio
  retainVersions: 3
  config:
    maxBatchSize: 64
```

The tables below list every field. `kubectl explain tm.spec` gives the same text, and
`kubectl explain tm.spec.config` lists Triton's own fields. The descriptions use these terms:

| Term | Meaning |
|---|---|
| Repository | The folder on the operator's volume from which Triton loads models. |
| Pull | To download a model's files from S3, its [source](sources.md), and verify them. |
| Staging | The folder on the volume where files wait until they have been checked. |
| Publish | To move checked files into the repository, as a numbered [version](rollouts.md#versions). |
| Retire | To remove a version from the repository. |
| Artifact | A file that a version needs, such as `model.pt`. |
| Config | Triton's `config.pbtxt`. It is *bundled* if the source has one, and otherwise generated. |
| Inspection | [Running the model](formats.md#inspection) to find its tensors and whether batching is safe. |
| Signature | The names, types and shapes of a model's inputs and outputs. |
| Replica | One Triton server. |
| Pass | One round of reconciling: comparing a resource with what is served, and acting on it. |
| The operator's identity | The operator's own [S3 credentials](credentials.md#the-operators-identity). |
"""
ARGOCD_PATCH = """\
# Written by `make generate` from health.lua. Apply it with:
#   kubectl patch configmap argocd-cm -n argocd --patch-file deploy/argocd/argocd-cm.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.{group}_{kind}: |
{script}"""
BOUNDS = {
    "minimum": "At least {:,}.",
    "maximum": "At most {:,}.",
    "maxItems": "At most {:,} entries.",
    "maxLength": "At most {:,} characters.",
}
NOT_EXPANDED = "config"  # Triton documents its own hundreds of fields


def generated_files() -> dict[Path, str]:
    crd, crd_text = build_crd()["spec"], render_crd()
    script = textwrap.indent((ROOT / "deploy/argocd/health.lua").read_text(), "    ")
    return {
        ROOT / "deploy/crds/tritonmodels.yaml": crd_text,
        ROOT / "deploy/helm/files/tritonmodels.yaml": crd_text,
        ROOT / "deploy/argocd/argocd-cm.yaml": ARGOCD_PATCH.format(
            group=crd["group"], kind=crd["names"]["kind"], script=script
        ),
        ROOT / "docs/reference.md": _reference(crd),
    }


def _reference(crd: Schema) -> str:
    (version,) = crd["versions"]
    lines = [REFERENCE_INTRODUCTION.format(api_version=f"{crd['group']}/{version['name']}")]
    for part in ("spec", "status"):
        schema = version["schema"]["openAPIV3Schema"]["properties"][part]
        lines += [f"## {part}", "", "| Field | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += [*_rows(schema, ""), ""]
        if rules := _rules(schema):
            lines += [*rules, ""]
    return "\n".join(lines)


def _rows(parent: Schema, prefix: str) -> Iterator[str]:
    for name, field in parent.get("properties", {}).items():
        default = "required" if name in parent.get("required", ()) else _default(field)
        cells = (f"`{prefix}{name}`", _type(field), default, _meaning(field))
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        if prefix + name != NOT_EXPANDED:
            step = "[]." if "items" in field else "."
            yield from _rows(field.get("items", field), prefix + name + step)


def _type(field: Schema) -> str:
    return f"list of {_type(field['items'])}" if "items" in field else str(field.get("type", "any"))


def _default(field: Schema) -> str:
    value = field.get("default")
    if value in (None, "", [], {}):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _meaning(field: Schema) -> str:
    sentences = [" ".join(field.get("description", "").split())]
    if choices := field.get("items", field).get("enum"):
        sentences.append(f"Values: {', '.join(f'`{choice}`' for choice in choices)}.")
    sentences += [text.format(field[bound]) for bound, text in BOUNDS.items() if bound in field]
    return " ".join(filter(None, sentences + _rules(field)))


def _rules(field: Schema) -> list[str]:
    return [f"Rule: {rule['message']}." for rule in field.get("x-kubernetes-validations", ())]


def main() -> None:
    for path, text in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    main()

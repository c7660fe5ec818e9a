"""The CustomResourceDefinition, generated from the typed spec and status."""

from typing import Any

import yaml
from pydantic import BaseModel

from triton_operator import modelconfig
from triton_operator.api.resource import GROUP, KIND, PLURAL, VERSION
from triton_operator.api.spec import Spec
from triton_operator.api.status import Status

Schema = dict[str, Any]


def _structural(node: Schema, definitions: Schema) -> Schema:
    """Rewrites a JSON schema into the form that a CRD allows, without references, unions or titles."""
    node = dict(node)
    if "anyOf" in node:
        (present,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
        return _structural(present | node, definitions)
    if "$ref" in node:
        return _structural(definitions[node.pop("$ref").rpartition("/")[2]] | node, definitions)
    for key in ("title", "$defs"):
        node.pop(key, None)
    if isinstance(values := node.pop("additionalProperties", None), dict) and "type" in values:
        # Without this schema, the API server prunes a map's entries.
        node["additionalProperties"] = _structural(values, definitions)
    # A default that says no more than the field's absence would only lengthen `kubectl describe`.
    if node.get("default") in (None, [], {}, "") or node["default"] is False:
        node.pop("default", None)
    if "const" in node:  # a Literal of one value
        node["enum"] = [node.pop("const")]
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if "properties" in node:
        node["properties"] = {
            name: _structural(part, definitions) for name, part in node["properties"].items()
        }
    return node


def _schema(model: type[BaseModel], description: str) -> Schema:
    schema = model.model_json_schema()
    return _structural(schema, schema["$defs"]) | {"description": description}


def _column(name: str, kind: str, path: str, *, wide: bool = False) -> Schema:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def spec_schema() -> Schema:
    """Returns the spec's schema, with the defaults that the operator applies."""
    spec = _schema(Spec, "The model to serve.")
    description = spec["properties"]["config"]["description"]
    spec["properties"]["config"] = modelconfig.json_schema() | {"description": description}
    return spec


def build_crd() -> Schema:
    spec = spec_schema()
    # The API server would write each default into every resource, where it hides what the user chose.
    for field in spec["properties"].values():
        if "default" in field:
            field["description"] += f" The default is {field.pop('default')}."
    # Helm and Flux treat a resource that has no status as ready, so the status gets a default.
    status = _schema(Status, "What is on the volume and in Triton.") | {"default": {"observedGeneration": -1}}
    ready = '.status.conditions[?(@.type=="Ready")]'
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["tm"]},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [
                        _column("Ready", "string", f"{ready}.status"),
                        _column("Reason", "string", f"{ready}.reason"),
                        _column("Version", "integer", ".status.version"),
                        _column("Candidate", "string", ".status.candidate.id"),
                        _column("Format", "string", ".status.format"),
                        _column("Deployed", "boolean", ".status.deployed"),
                        _column("Age", "date", ".metadata.creationTimestamp"),
                        _column("Source", "string", ".spec.source.uri", wide=True),
                        _column("Message", "string", f"{ready}.message", wide=True),
                    ],
                    "schema": {
                        "openAPIV3Schema": {
                            "type": "object",
                            "description": "A model that NVIDIA Triton should serve.",
                            "required": ["spec"],
                            "properties": {"spec": spec, "status": status},
                        }
                    },
                }
            ],
        },
    }


class _Dumper(yaml.SafeDumper):
    """Writes a repeated object out again, where PyYAML would write an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def render_crd() -> str:
    return yaml.dump(build_crd(), Dumper=_Dumper, sort_keys=False, width=110)

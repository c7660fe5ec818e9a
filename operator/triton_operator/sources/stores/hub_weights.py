"""Chooses one form of a model's weights from a Hub repository, which often holds the same in several. Pure."""

import posixpath
import re
from collections.abc import Collection

# In the order of preference.
_FORMS = {
    "safetensors": r".*\.safetensors(\.index\.json)?",
    "pytorch": r"(.*/)?(pytorch_model|diffusion_pytorch_model|adapter_model).*\.bin(\.index\.json)?",
    "onnx": r"onnx/.*|.*\.onnx([._]data.*)?",
    "other": r"(openvino|coreml)/.*|(.*/)?(openvino_.*|(tf|flax)_model.*|rust_model\.ot)|.*\.(gguf|tflite|mlmodel)",
}
_LOADABLE = ("model.onnx", "model.pt", "model.plan")
_LAID_OUT = ("config.pbtxt", "model.py")
# An edit of these would otherwise make a new version.
_PAPERWORK = ("README.md", ".gitattributes")


def needed(names: Collection[str]) -> dict[str, str]:
    """Gives the files to pull, by the paths that they get."""
    forms = {
        name: next((form for form in _FORMS if re.fullmatch(_FORMS[form], name, re.S)), None)
        for name in names
    }
    rest = {name: name for name in names if not forms[name] and name not in _PAPERWORK}
    preferred = {posixpath.dirname(name) for name in names if forms[name] == "safetensors"}
    if any(name in names for name in _LAID_OUT):
        # Its author chose the files, so only copies that transformers would pass over are left out.
        spare = {
            name
            for name in names
            if forms[name] in ("pytorch", "other") and posixpath.dirname(name) in preferred
        }
        return {name: name for name in names if name not in spare and name not in _PAPERWORK}
    if loadable := next((name for name in _LOADABLE if name in names), None):
        return rest | with_external_data(loadable, names)
    best = next((form for form in _FORMS if form in forms.values()), None)
    graphs = [name for name in names if name.endswith(".onnx")]
    plain = [name for name in graphs if posixpath.basename(name) == "model.onnx"] or graphs
    if best == "onnx" and len(plain) == 1:  # beside its quantised variants
        return rest | with_external_data(plain[0], names)
    # One module of a sentence-transformers model may be a pickle where the others are not.
    pickled = {
        name for name in names if forms[name] == "pytorch" and posixpath.dirname(name) not in preferred
    }
    return rest | {name: name for name in names if (best and forms[name] == best) or name in pickled}


def with_external_data(path: str, names: Collection[str]) -> dict[str, str]:
    """Gives a file and, for a large ONNX graph, the weights that exporters put beside it."""
    data = [
        name for name in names if path.endswith(".onnx") and name.startswith((f"{path}_data", f"{path}.data"))
    ]
    return {posixpath.basename(name): name for name in (path, *data)}

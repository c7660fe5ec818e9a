"""Small ONNX files from their text form."""

import onnx


def onnx_file(graph, ir_version=8, opsets='"" : 17'):
    text = f"<ir_version: {ir_version}, opset_import: [{opsets}]> {graph}"
    return onnx.parser.parse_model(text).SerializeToString()


def tensor(role, name, dims, data_type="FP32", extra=""):
    return f'{role} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {extra} }}\n'


def onnx_config(rows, x, y, extra=""):
    """For a graph from x to y."""
    tensors = tensor("input", "x", x) + tensor("output", "y", y)
    return f'backend: "onnxruntime"\nmax_batch_size: {rows}\n{tensors}{extra}'.encode()


DOUBLES = onnx_file("g (float[N,3] x) => (float[N,3] y) { y = Add(x, x) }")
ONE_ROW = onnx_file("g (float[1,3] x) => (float[1,3] y) { y = Add(x, x) }")
CENTRES = onnx_file("g (float[N,3] x) => (float[N,3] y) { m = ReduceMean<axes=[0]>(x) y = Sub(x, m) }")
SCALES = onnx_file("g (float[N,3] x, float k) => (float[N,3] y) { y = Mul(x, k) }")
HAS_DEFAULT = onnx_file("g (float[N,3] x, float[3] bias = {1, 2, 3}) => (float[N,3] y) { y = Add(x, bias) }")
ZIPMAP = onnx_file(
    "g (float[N,3] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1, 2]>(x) }",
    opsets='"" : 17, "ai.onnx.ml" : 3',
)
CUSTOM_OPERATOR = onnx_file(
    "g (float[N,3] x) => (float[N,3] y) { y = ours.Twist(x) }", opsets='"" : 17, "ours" : 1'
)

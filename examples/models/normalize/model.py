"""Scales 8-bit pixels to the range 0 to 1."""

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            pixels = pb.get_input_tensor_by_name(request, "pixels").as_numpy()
            responses.append(pb.InferenceResponse([pb.Tensor("normalized", pixels.astype(np.float32) / 255)]))
        return responses

# NVIDIA's server from its wheel, with the tests' stand-in backends. It also carries MinIO for the tests' bucket.
ARG BASE
FROM ${BASE}
ARG PACKAGES
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-compile $PACKAGES \
    && /opt/venv/bin/python -c 'import torch, onnxruntime' \
    && cd /opt/venv/lib/*/site-packages && rm -r torch/include torch/test
ARG TRITON
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps --target /opt/triton $TRITON \
    && ln -s /opt/triton/pytriton/tritonserver /opt/tritonserver \
    && cd /opt/tritonserver && cp python_backend_stubs/3.11/triton_python_backend_stub backends/python/
COPY backends /opt/triton/pytriton/tritonserver/backends
COPY minio /usr/local/bin/
ENV PATH=/opt/venv/bin:/opt/tritonserver/bin:/usr/local/bin:/usr/bin:/bin OPENBLAS_NUM_THREADS=1

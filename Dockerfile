# Python 3.13's stricter certificate checks reject the CA of some managed clusters.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
# The CPU build of torch is on PyTorch's own index. For a Job that inspects on a GPU, pass TORCH=torch==2.13.0.
ARG TORCH=torch==2.13.0+cpu
ARG TORCH_INDEX_URL=
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/venv
RUN /opt/venv/bin/pip install --no-compile ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH" \
    || { echo "Cannot install $TORCH: set TORCH_INDEX_URL to the index of PyTorch's CPU builds" >&2; exit 1; }
COPY pyproject.toml README.md deploy/image/trim.py /src/
COPY operator /src/operator
RUN /opt/venv/bin/pip install --no-compile '/src[convert]' && /opt/venv/bin/python /src/trim.py

FROM ${BASE}
RUN groupadd --gid 65532 nonroot \
    && useradd --uid 65532 --gid 65532 --home-dir /tmp --no-create-home --no-log-init nonroot
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
# A pod may run as a UID with no passwd entry, and Kopf does not start without the user's name.
ENV USER=nonroot HOME=/tmp
USER 65532:65532
ENTRYPOINT ["triton-operator"]
CMD ["--help"]

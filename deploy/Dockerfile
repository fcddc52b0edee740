# From the top of the checkout:
#   docker build -f deploy/Dockerfile -t kvferry:0.1.0 .
#   docker build -f deploy/Dockerfile -t kvferry-vllm:0.1.0 --target vllm .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    libcap2-bin libclang1-14 libclang-common-14-dev python3-venv
RUN python3 -m venv /venv
# NIXL's wheel holds proprietary parts: read its licence before you publish an image.
COPY scripts/requirements-nixl.txt /
RUN /venv/bin/pip install --no-deps --no-compile --target /opt/nixl -r /requirements-nixl.txt \
    && rm -r /opt/nixl/nixl_ep*
WORKDIR /source
COPY . .
RUN /venv/bin/pip wheel --no-deps --wheel-dir /wheels . && /venv/bin/pip install --no-deps /wheels/*
# A process that is not root gets IPC_LOCK only through its file. Where the container lacks the
# capability, the sidecar runs without it.
RUN strip /venv/bin/kvferry && setcap cap_ipc_lock=p /venv/bin/kvferry

FROM ${VLLM_IMAGE} AS vllm
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/* vllm-router==0.1.17

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/* && install -d -o 65532 -g 65532 /run/kvferry
COPY --from=build /opt/nixl /opt/nixl
COPY --from=build /venv/bin/kvferry /usr/local/bin/
ENV KVFERRY_NIXL_LIBRARY=/opt/nixl KVFERRY_SOCKET=/run/kvferry/kvferry.sock
USER 65532:65532
ENTRYPOINT ["kvferry"]
CMD ["serve"]

# From the top of the checkout:
#   docker build -f deploy/Dockerfile -t kvferry:0.1.0 .
#   docker build -f deploy/Dockerfile -t kvferry-vllm:0.1.0 --target vllm .
# With `--build-context wheel=FOLDER`, the wheel in that folder is used and nothing is compiled.
ARG BASE_IMAGE=debian:bookworm-slim
ARG RUST_IMAGE=rust:1.95-bookworm
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${RUST_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    libclang1-14 libclang-common-14-dev python3-venv
RUN python3 -m venv /venv
WORKDIR /source
COPY . .
RUN /venv/bin/pip wheel --no-deps --wheel-dir /wheels .

FROM scratch AS wheel
COPY --from=build /wheels/ /

FROM ${BASE_IMAGE} AS unpack
RUN apt-get update && apt-get install -y --no-install-recommends \
    binutils libcap2-bin patchelf python3-pip
# NIXL's wheel holds proprietary parts: read its licence before you publish an image.
COPY scripts/requirements-nixl.txt /
RUN pip install --no-deps --no-compile --target /opt/nixl -r /requirements-nixl.txt \
    && rm -r /opt/nixl/nixl_ep*
COPY --from=wheel / /wheels/
RUN pip install --no-deps --no-compile --target /opt/kvferry /wheels/*.whl
# A process that is not root gets IPC_LOCK only through its file. Where the container lacks the
# capability, the sidecar runs without it.
#
# For such a file the loader ignores LD_LIBRARY_PATH, which is how GKE supplies the driver. So the
# binary names that folder itself. UCX's modules have a search path of their own, and get links on
# it. Where the folder is missing, the loader goes on to the usual places.
ARG DRIVER_FOLDER=/usr/local/nvidia/lib64
RUN strip /opt/kvferry/bin/kvferry \
    && patchelf --force-rpath --set-rpath ${DRIVER_FOLDER} /opt/kvferry/bin/kvferry \
    && setcap cap_ipc_lock=p /opt/kvferry/bin/kvferry \
    && ln -s ${DRIVER_FOLDER}/libcuda.so.1 ${DRIVER_FOLDER}/libnvidia-ml.so.1 /opt/nixl/nixl_cu*.libs/

# The engine's image has the binary too, for `kvferry drain` and `kvferry run`.
FROM ${VLLM_IMAGE} AS vllm
# For Dynamo, name its package here.
ARG ROUTER=vllm-router==0.1.17
RUN pip install --no-cache-dir ${ROUTER}
COPY --from=unpack /opt/nixl /opt/nixl
COPY --from=wheel / /wheels/
RUN pip install --no-cache-dir /wheels/*.whl && kvferry --version
ENV KVFERRY_NIXL_LIBRARY=/opt/nixl

FROM ${BASE_IMAGE}
# NIXL links OpenSSL, and its wheel does not carry it.
RUN apt-get update && apt-get install -y --no-install-recommends \
    ibverbs-providers libibverbs1 libssl3 \
    && rm -rf /var/lib/apt/lists/* && install -d -o 65532 -g 65532 /run/kvferry
COPY --from=unpack /opt/nixl /opt/nixl
COPY --from=unpack /opt/kvferry/bin/kvferry /usr/local/bin/
ENV KVFERRY_NIXL_LIBRARY=/opt/nixl KVFERRY_SOCKET=/run/kvferry/kvferry.sock
USER 65532:65532
ENTRYPOINT ["kvferry"]
CMD ["serve"]

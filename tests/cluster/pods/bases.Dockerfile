# Stand-ins for the images that deploy/Dockerfile and the kubelet would pull from a registry.
ARG BASE_IMAGE=scratch

# Its context is the tree that scripts/setup-cluster makes.
FROM scratch AS debian
COPY . /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV PIP_CERT=/etc/trusted.crt CARGO_HTTP_CAINFO=/etc/trusted.crt

# The toolchain, cargo's home and the target folder are mounted during the build.
FROM ${BASE_IMAGE} AS rust
RUN apt-get update && apt-get install -y --no-install-recommends g++
ARG CARGO_HOME
ENV PATH=/opt/rust/bin:$PATH CARGO_HOME=$CARGO_HOME CARGO_TARGET_DIR=/opt/target

FROM ${BASE_IMAGE} AS engine
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /venv
ENV PATH=/venv/bin:$PATH
COPY engine.py /venv/bin/vllm

FROM scratch AS pause
COPY --from=busybox /busybox /
# As the first process of a pod, it reaps orphans and ends when it is told to.
ENTRYPOINT ["/busybox", "sh", "-c", "trap exit TERM; /busybox sleep inf & wait"]

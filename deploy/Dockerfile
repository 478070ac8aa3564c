# From the repository's root: docker build -f deploy/Dockerfile -t agent-reach .
# A worker needs what its jobs need, so give it another BASE_IMAGE, with a C library no older than Debian 12's.
ARG RUST_IMAGE=rust:1-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p agent-reach

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/reach /usr/local/bin/
RUN echo 'reach:x:10001:10001::/data:/bin/sh' >>/etc/passwd && echo 'reach:x:10001:' >>/etc/group \
    && mkdir /data && chown 10001:10001 /data
USER 10001:10001
ENV REACH_DATA_DIR=/data
ENTRYPOINT ["reach"]

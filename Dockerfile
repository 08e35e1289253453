# Builds for the platform that it runs on, amd64 or arm64. To package a static binary built elsewhere, pass
# --build-context builder=DIR, where DIR holds out/lastcall and etc/ssl/certs/ca-certificates.crt.
FROM rust:1.95-bookworm AS builder
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY src src
# Cargo reads every member of the workspace, even one that it does not build.
COPY tests/sandbox tests/sandbox
# The published chart's OCI reference, for the `helm install` line that the binary prints.
ARG LASTCALL_CHART
RUN cargo static && install -D target/release/lastcall /out/lastcall

FROM scratch
LABEL org.opencontainers.image.title="lastcall" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=builder /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=builder /out/lastcall /usr/local/bin/lastcall
COPY LICENSE /usr/share/licenses/lastcall/LICENSE
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/lastcall"]
CMD ["run"]

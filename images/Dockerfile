# `make image` builds this, with the binaries of `make dist` as its context.
FROM scratch
COPY agent coordinator /
USER 65532:65532
ENTRYPOINT ["/agent"]

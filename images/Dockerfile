# `make image` builds this, with the binaries of `make dist` as its context.
FROM scratch
COPY agent coordinator /
# For a pipeline's step that launches a job. /paceline is where pods mount the agent's volume.
COPY paceline /bin/
USER 65532:65532
ENTRYPOINT ["/agent"]

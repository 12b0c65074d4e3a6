#!/usr/bin/env bash
# Installs the programs that some tests drive, where that can be done without asking.
# A test whose program is missing says that it was skipped, and fails in CI.
set -euo pipefail

# Each argument is PROGRAM:PACKAGE, or FILE:PACKAGE.
(($#)) || set -- nft:nftables promtool:prometheus unshare:util-linux openssl:openssl chromium:chromium \
  ip:iproute2 slurmctld:slurmctld slurmd:slurmd srun:slurm-client munged:munge mpirun:openmpi-bin \
  s3fs:s3fs fusermount3:fuse3 /usr/include/fuse3/fuse.h:libfuse3-dev
missing=()
for pair; do
  [[ $pair == /* && -e ${pair%:*} ]] || PATH=$PATH:/usr/sbin:/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
((${#missing[@]})) || exit 0

# Under systemd, installing a server would start it.
if ((EUID == 0)) && command -v apt-get >/dev/null && [[ ! -d /run/systemd/system || ${CI:-} ]]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
else
  echo "some tests will be skipped; to run them, install: ${missing[*]}" >&2
fi

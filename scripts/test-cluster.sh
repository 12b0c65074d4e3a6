#!/usr/bin/env bash
# Publishes the image, and runs the tests on real pods. Arguments go to the test runner.
# docs/testing.md says how to use a cluster of your own.
set -euo pipefail
cd "$(dirname "$0")/.."

publish_and_test() {
  make -o dist push REGISTRY="$PACELINE_TEST_REGISTRY"
  cargo test --locked --test blackbox -- --ignored --test-threads 3 "${@:-cluster::}"
}

if [[ ${PACELINE_TEST_KUBECONFIG:-} ]]; then
  : "${PACELINE_TEST_REGISTRY:?set it to a registry that you can push to and the cluster can pull from}"
  publish_and_test "$@"
  exit
fi

state=$PWD/target/cluster
cluster() { tests/cluster.sh "$1" "$state" "${@:2}"; }

cluster deps
scripts/test-tools.sh buildah:buildah docker-registry:docker-registry
# The C library of CentOS 6, with its name service modules, for the agent to stay clear of.
[[ -d $state/old-glibc ]] ||
  micromamba create -q -y -p "$state/old-glibc" --override-channels -c conda-forge sysroot_linux-64=2.12
# The node has no way out, so whatever has to be fetched is fetched now.
cargo test --locked --test blackbox --no-run

cluster down
trap 'cluster down' EXIT
cluster up

registry=localhost:5000 scratch=$state/run/test
mkdir -p "$scratch"/old/{bin,etc,lib64}
cat >"$scratch/registry.yaml" <<END
{version: 0.1, storage: {filesystem: {rootdirectory: $scratch/registry}}, http: {addr: "$registry"}}
END
printf '[[registry]]\nlocation = "%s"\ninsecure = true\n' "$registry" >"$scratch/registries.conf"
# It ends with the cluster, whose process it is.
cluster exec docker-registry serve "$scratch/registry.yaml" >"$state/log/registry.log" 2>&1 &

cp -a "$state"/run/images/busybox/bin "$scratch/old/"
cp -a "$state"/old-glibc/*/sysroot/lib64/*.so* "$scratch/old/lib64/"
printf 'passwd: compat\ngroup: compat\nhosts: files nis dns\n' >"$scratch/old/etc/nsswitch.conf"
cluster image localhost/old-glibc:test "$scratch/old"

export BUILDER=buildah STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot CONTAINERS_REGISTRIES_CONF=$scratch/registries.conf
export PACELINE_TEST_KUBECONFIG=$state/run/etc/kubeconfig PACELINE_TEST_REGISTRY=$registry PACELINE_TEST_OWN_NODE=true
cluster exec timeout 60 sh -c "until busybox wget -q -O /dev/null http://$registry/v2/ 2>/dev/null; do sleep 0.1; done"
cluster exec env -u KUBECONFIG scripts/test-cluster.sh "$@"

#!/usr/bin/env bash
# Publishes the image, and runs the tests on real pods. Arguments go to the test runner.
# docs/testing.md says how to use a cluster of your own.
set -euo pipefail
cd "$(dirname "$0")/.."

publish_and_test() {
  make -o dist push REGISTRY="$PACELINE_TEST_REGISTRY"
  local absent=(--skip with_real::)
  [[ -z ${PACELINE_TEST_CONTROLLERS:-} ]] || absent=()
  cargo test --locked --test blackbox -- --ignored --test-threads 3 "${absent[@]}" "${@:-cluster::}"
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

# Kubeflow's operator gives a PyTorchJob's Workers an init container of this name, for its nslookup.
# That of Debian's busybox fails if any search domain lacks the name, and its shell takes no other from PATH.
if [[ ${PACELINE_TEST_CONTROLLERS:-} ]]; then
  cp -a "$state/run/images/busybox" "$scratch/alpine"
  install /dev/stdin "$scratch/alpine/bin/sh" <<'END'
#!/bin/busybox sh
exec busybox sh -c 'nslookup() { busybox nslookup "$1" | grep ^Name:; }; '"$2"
END
  cluster image docker.io/library/alpine:3.10 "$scratch/alpine"
fi
# Each program runs as the pod that its own manifest describes, less what it asks of this small node.
for manifest in ${PACELINE_TEST_CONTROLLERS:+"$PACELINE_TEST_CONTROLLERS"/*.yaml}; do
  name=$(basename "$manifest" .yaml)
  install -D "${manifest%.yaml}" "$scratch/$name/manager"
  install -d -m 1777 "$scratch/$name/tmp"
  cluster image "localhost/$name:test" "$scratch/$name" /manager
  cluster exec kubectl label --local -f "$manifest" paceline/test=controller -o json |
    jq --arg image "localhost/$name:test" 'select(.kind == "Deployment").spec |= (.replicas = 1 |
      .template.spec.containers[0] |= (.image = $image | .imagePullPolicy = "Never" |
        .securityContext.runAsUser = 65532 | del(.resources, .livenessProbe)))' |
    cluster exec kubectl apply --server-side -f - >/dev/null
done
# Each waits a minute or two for the kubelet to bring it its certificate.
[[ -z ${PACELINE_TEST_CONTROLLERS:-} ]] ||
  cluster exec kubectl wait --all-namespaces --timeout 5m --for condition=Available deployment -l paceline/test=controller

export BUILDER=buildah STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot CONTAINERS_REGISTRIES_CONF=$scratch/registries.conf
export PACELINE_TEST_KUBECONFIG=$state/run/etc/kubeconfig PACELINE_TEST_REGISTRY=$registry PACELINE_TEST_OWN_NODE=true
cluster exec timeout 60 sh -c "until busybox wget -q -O /dev/null http://$registry/v2/ 2>/dev/null; do sleep 0.1; done"
cluster exec env -u KUBECONFIG scripts/test-cluster.sh "$@"

#!/usr/bin/env bash
# Gathers what `make release` has built, for this machine's architecture, into target/release-files.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$1 image=$2 builder=$3
folder=target/release-files
case $(uname -m) in
  x86_64) arch=amd64 ;;
  aarch64) arch=arm64 ;;
  *) arch=$(uname -m) ;;
esac

built=$(target/dist/paceline --version)
[[ $built == "paceline $version" ]] || { echo "this is $built, not $version; change the version in Cargo.toml" >&2; exit 2; }

rm -rf $folder
mkdir -p $folder
cp target/wheels/*.whl $folder
tar -czf "$folder/paceline-$version-linux-$arch.tar.gz" --owner=0 --group=0 LICENSE -C target/dist agent coordinator paceline
archive=$folder/paceline-$version-image-$arch.tar
if [[ $builder == *buildah ]]; then
  "$builder" push --quiet "$image" "docker-archive:$archive:$image"
else
  "$builder" save -o "$archive" "$image"
fi
target/python/helm/bin/helm package charts/paceline --version "$version" --app-version "$version" --destination $folder
cd $folder
sums=$(sha256sum -- *)
echo "$sums" | tee SHA256SUMS

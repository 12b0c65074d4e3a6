# Publishes a release when a tag such as v0.2.0 is pushed. docs/releases.md says what of it has run.
name: release
on:
  push:
    tags: ["v*"]
permissions: {contents: read}

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: mamba-org/setup-micromamba@v2
      - run: make check-oldest-rust test-release
      - run: make release VERSION="${GITHUB_REF_NAME#v}" BUILDER=docker
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/release-files

  publish:
    needs: build
    runs-on: ubuntu-24.04
    # This environment has the variable REGISTRY, the two secrets below, and PyPI's trust.
    environment: release
    permissions: {contents: write, id-token: write}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with: {path: built}
      - name: Check and gather the files
        run: |
          mkdir files wheels
          for folder in built/*; do (cd "$folder" && sha256sum --check SHA256SUMS && cp paceline* ../../files); done
          (cd files && sha256sum paceline* >SHA256SUMS)
          cp files/*.whl wheels
      - name: Publish the image and the chart
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          image=$REGISTRY/paceline:$version
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          for arch in amd64 arm64; do
            docker load --input "files/paceline-$version-image-$arch.tar"
            docker tag "paceline:$version" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          helm push "files/paceline-$version.tgz" "oci://$REGISTRY/charts"
      - uses: pypa/gh-action-pypi-publish@release/v1
        with: {packages-dir: wheels}
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes files/*

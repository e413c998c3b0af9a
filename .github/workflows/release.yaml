# A tag such as v0.1.0 checks and builds a release, pushes its image, and drafts a GitHub release.
# docs/guides/releases.md names the variable and the secrets that it needs.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The upgrade test starts from earlier releases.
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make release IMAGE="$IMAGE" TAG="$GITHUB_REF_NAME"
        env:
          IMAGE: ${{ vars.RELEASE_IMAGE }}
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist/
          if-no-files-found: error

  # Apart, so that no code of the project or its dependencies runs beside the credentials.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
      - uses: oras-project/setup-oras@v1
      - run: sha256sum --check SHA256SUMS
      - name: Push the image, keeping its digest
        env:
          IMAGE: ${{ vars.RELEASE_IMAGE }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          oras login "${IMAGE%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          oras cp --from-oci-layout "kvscope-$version-image.tar:$version" "$IMAGE:$version"
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*

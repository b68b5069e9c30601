# Tests each change. A tag vX.Y.Z also publishes wheels, the image and the chart.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.15"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y clang libclang-rt-dev llvm
      - run: make --keep-going test lint test-c

  version:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    outputs:
      number: ${{ steps.names.outputs.number }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - id: names
        name: Check that the package and the chart have the tag's version
        run: |
          number=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$number\"" pyproject.toml
          grep -Fx "version: $number" deploy/helm/cgpulse/Chart.yaml
          grep -Fx "appVersion: $number" deploy/helm/cgpulse/Chart.yaml
          printf 'number=%s\nregistry=ghcr.io/%s\n' "$number" "${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  wheels:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - if: runner.arch == 'X64'
        run: pipx run build --sdist
      - run: pipx run --spec 'cibuildwheel>=3,<4' cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_* # The stable ABI serves every later Python.
          CIBW_TEST_COMMAND: python -c "import collector.agent"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist

  images:
    needs: version
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      IMAGE: ${{ needs.version.outputs.registry }}/cgpulse:${{ needs.version.outputs.number }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: docker build --file deploy/Containerfile --tag "$IMAGE" .
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN" && docker push "$IMAGE"
        env:
          TOKEN: ${{ github.token }}

  publish-chart:
    needs: [version, wheels, images]
    runs-on: ubuntu-24.04
    permissions: {contents: read, packages: write}
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      VERSION: ${{ needs.version.outputs.number }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - name: Join the images under one tag
        run: docker buildx imagetools create --tag "$REGISTRY/cgpulse:$VERSION" "$REGISTRY/cgpulse:$VERSION"-{amd64,arm64}
      - name: Push a chart that names that image
        run: |
          yq --inplace '.image.repository = strenv(REGISTRY) + "/cgpulse"' deploy/helm/cgpulse/values.yaml
          helm package deploy/helm/cgpulse
          helm push "cgpulse-$VERSION.tgz" "oci://$REGISTRY/charts"

  publish-wheels:
    needs: publish-chart # Last, since PyPI takes each version only once.
    runs-on: ubuntu-24.04
    environment: pypi
    permissions: {id-token: write}
    steps:
      - uses: actions/download-artifact@v5
        with: {pattern: dist-*, path: dist, merge-multiple: true}
      - uses: pypa/gh-action-pypi-publish@release/v1

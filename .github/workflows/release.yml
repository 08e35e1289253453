name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # An optional repository variable: the image's full name without a tag. With none, it is ghcr.io/OWNER/REPO.
  IMAGE: ${{ vars.IMAGE }}

jobs:
  check:
    runs-on: ubuntu-24.04
    outputs:
      chart: ${{ steps.names.outputs.chart }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: The tag names the version of the crate and of the chart
        id: names
        run: |
          chart=$(.ci/publish chart)
          echo "chart=$chart" >> "$GITHUB_OUTPUT"
      - name: Licences, bans and advisories
        run: |
          cargo install --locked cargo-deny@0.19.0
          cargo deny --locked check

  linux:
    needs: check
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
      LASTCALL_CHART: ${{ needs.check.outputs.chart }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image
        run: |
          docker build --build-arg LASTCALL_CHART --tag "lastcall:$ARCH" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm --network none "lastcall:$ARCH" --version
      - name: Pack the image, and its binary with the unit
        run: |
          mkdir dist
          docker save --output "dist/image-$ARCH.tar" "lastcall:$ARCH"
          docker cp "$(docker create "lastcall:$ARCH"):/usr/local/bin/lastcall" lastcall
          grep -qaF "$LASTCALL_CHART" lastcall
          tar -czf "dist/lastcall-${GITHUB_REF_NAME#v}-linux-$ARCH.tar.gz" lastcall systemd LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ matrix.arch }}
          path: dist

  macos:
    needs: check
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: macos-15-intel}
          - {arch: arm64, runner: macos-15}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
      LASTCALL_CHART: ${{ needs.check.outputs.chart }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build and pack the command
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal --no-self-update
          cargo "+$rust" build --release --locked -p lastcall --bin lastcall
          cp target/release/lastcall .
          ./lastcall --version
          LC_ALL=C grep -qaF "$LASTCALL_CHART" lastcall
          mkdir dist
          tar -czf "dist/lastcall-${GITHUB_REF_NAME#v}-darwin-$ARCH.tar.gz" lastcall LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: darwin-${{ matrix.arch }}
          path: dist

  publish:
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Push the image and the chart
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: .ci/publish push dist
      - name: Publish the release
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md dist/*

name: Release
on:
  push:
    tags: ["v*"]

jobs:
  build:
    strategy:
      matrix:
        include:
          # A binary requires the glibc that it was built against. These containers have 2.28.
          - os: ubuntu-latest
            container: quay.io/pypa/manylinux_2_28_x86_64
            target: x86_64-unknown-linux-gnu
          - os: ubuntu-24.04-arm
            container: quay.io/pypa/manylinux_2_28_aarch64
            target: aarch64-unknown-linux-gnu
          - { os: macos-latest, target: aarch64-apple-darwin }
          # The C runtime is linked statically, so the binary needs no redistributable.
          - os: windows-latest
            target: x86_64-pc-windows-msvc
            rustflags: -C target-feature=+crt-static
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    defaults:
      run:
        shell: bash
    env:
      TARGET: ${{ matrix.target }}
      RUSTFLAGS: ${{ matrix.rustflags }}
    steps:
      - uses: actions/checkout@v7
      - uses: dtolnay/rust-toolchain@1.100.1
      - run: cargo install --locked --path . --target "$TARGET" --root built
      - run: built/bin/charrnn check --backend cpu
      - name: Pack
        run: |
          cp LICENSE README.md built/bin
          mkdir dist
          cd built/bin
          if [ "$RUNNER_OS" = Windows ]; then
              7z a "../../dist/charrnn-$TARGET.zip" ./*
          else
              tar -czf "../../dist/charrnn-$TARGET.tar.gz" -- *
          fi
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - run: sha256sum charrnn-* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes charrnn-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

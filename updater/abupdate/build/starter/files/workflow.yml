# Builds and tests each change. A tag such as v1.1 makes a release, signed with the secret SIGNING_KEY.
# Set the variable SHIPPED_IMAGE to the URL of your oldest .img.zst, and each release is tested from there.
name: release
on:
  push:
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Install abupdate
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -r requirements.txt
          sudo ln -s "$RUNNER_TEMP"/venv/bin/{abupdate,pytest} /usr/local/bin/

      # The cache belongs to root, so it travels in an archive.
      - uses: actions/cache@v4
        id: cache
        with:
          path: ${{ runner.temp }}/cache.tar
          key: abupdate-${{ hashFiles('requirements.txt', 'abupdate.lock', 'mkosi.conf') }}
          restore-keys: abupdate-
      - name: Unpack the cache
        run: |
          if [[ -e $RUNNER_TEMP/cache.tar ]]; then
            sudo tar -xf "$RUNNER_TEMP/cache.tar" --numeric-owner --acls --xattrs --xattrs-include='*' -C /var/cache
            rm "$RUNNER_TEMP/cache.tar"
          fi

      - name: Build
        env:
          SIGNING_KEY: ${{ github.ref_type == 'tag' && secrets.SIGNING_KEY || '' }}
          SHIPPED_IMAGE: ${{ vars.SHIPPED_IMAGE }}
        run: |
          build=(sudo --preserve-env=SIGNING_KEY abupdate build --locked)
          version=0.$GITHUB_RUN_NUMBER
          if [[ $GITHUB_REF_TYPE == tag ]]; then
            version=${GITHUB_REF_NAME#v}
            build+=(--key env:SIGNING_KEY)
          fi
          if [[ $GITHUB_REF_TYPE == tag && -n $SHIPPED_IMAGE ]]; then
            curl --fail --location --create-dirs -o shipped/shipped_0.img.zst -- "$SHIPPED_IMAGE"
          else
            "${build[@]}" --version 0 -o shipped
          fi
          "${build[@]}" --version "$version"
      - name: Test the update and the fallback
        run: sudo pytest

      - name: Pack the cache
        if: steps.cache.outputs.cache-hit != 'true'
        run: |
          sudo tar -cf "$RUNNER_TEMP/cache.tar" --format=pax --numeric-owner --acls --xattrs \
            --anchored --exclude=abupdate/build -C /var/cache abupdate
      - uses: actions/upload-artifact@v4
        if: github.ref_type == 'tag'
        with:
          name: release
          path: |
            mkosi.output/
            !mkosi.output/*.img

# A branch is built and tested. A tag such as v1.1 or v1.1-rc1 is also signed, and published to the channel beta.
# A manual run promotes a release to stable, and a scheduled one steers its rollout. A weekly run proposes newer packages.
#
# In the repository's settings, make the environment "release", with required reviewers, and give it the secrets.
# Never add them to the repository itself, where a workflow on any branch could read them.
#
# Secrets:    SIGNING_KEY; for S3, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
# Variables:  PUBLISH_TO      such as s3://bucket/@HOSTNAME@; without it, a tag is only built and tested
#             AWS_ENDPOINT_URL, AWS_REGION   as your storage needs them
#             UPDATE_URL      where devices find that folder; set it once beta has a release
#             SHIPPED_IMAGE   the URL of the oldest .img.zst that you have flashed
#
# For rollouts in steps, run 'abupdate keygen rollout.key', and commit rollout.key.pub and fleet-keys.txt or your ledgers.
# Make the environment "rollout", with no reviewers, and limit it to the default branch. It never gets SIGNING_KEY.
#
# Secrets:    ROLLOUT_KEY; for S3, a login that can write PUBLISH_TO and read REPORTS
# Variables:  REPORTS         such as s3://reports/@HOSTNAME@; set it on the repository
name: release

on:
  push:
    branches: ["**"]
    tags: ["v[0-9]*"]
  schedule:
    - cron: "23 4 * * 1"
    - cron: "41 */3 * * *"
  workflow_dispatch:
    inputs:
      version:
        description: The release to promote to stable, such as 1.1
        required: true
      rollout:
        description: The percentage of devices that get it, or steps such as 1,10,50,100
        default: "10"
        required: true

permissions:
  contents: read

env:
  PUBLISH_TO: ${{ vars.PUBLISH_TO }}
  AWS_ENDPOINT_URL: ${{ vars.AWS_ENDPOINT_URL }}
  AWS_REGION: ${{ vars.AWS_REGION }}
  CHANNEL: ${{ vars.UPDATE_URL && format('{0}/beta', vars.UPDATE_URL) }}

jobs:
  build:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # a branch's version comes from the tags
          persist-credentials: false
      - uses: ./.github/actions/install

      - name: Build the branch
        if: github.ref_type == 'branch'
        run: |
          sudo abupdate build --locked --from-git --no-image
          sudo abupdate baseline --channel "$CHANNEL"

      - name: Build the release
        if: github.ref_type == 'tag'
        env:
          SHIPPED_IMAGE: ${{ vars.SHIPPED_IMAGE }}
        run: |
          sudo abupdate build --locked --from-git "$GITHUB_REF_NAME" --unsigned --no-image
          sudo abupdate baseline --image "$SHIPPED_IMAGE" --channel "$CHANNEL"

      - name: Test the update and the fallback
        run: sudo pytest

      - uses: actions/upload-artifact@v6
        if: github.ref_type == 'tag'
        with:
          name: release
          path: |
            mkosi.output/*.abu
            mkosi.output/*.cdx.json
          retention-days: 30 # as long as a job can wait for its review

  # This job and the next have the key. They run nothing of the project's, and take abupdate from the default branch.
  publish:
    needs: build
    if: github.ref_type == 'tag' && github.event_name == 'push' && vars.PUBLISH_TO
    runs-on: ubuntu-24.04
    environment: release
    steps:
      - uses: actions/checkout@v6
        with:
          ref: ${{ github.event.repository.default_branch }}
          fetch-depth: 0
          persist-credentials: false

      - name: Check that the tag is on the default branch
        run: git merge-base --is-ancestor "$GITHUB_SHA" HEAD

      - uses: ./.github/actions/install
        with:
          only: abupdate
      - uses: actions/download-artifact@v7
        with:
          name: release
          path: mkosi.output

      - name: Sign, and publish to beta
        env:
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          abupdate sign mkosi.output/*.abu --key env:SIGNING_KEY
          abupdate publish mkosi.output/*.abu --to "$PUBLISH_TO" --channel beta --key env:SIGNING_KEY

  promote:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    environment: release
    steps:
      - uses: actions/checkout@v6
        with:
          ref: ${{ github.event.repository.default_branch }}
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          only: abupdate

      - name: Promote to stable
        env:
          VERSION: ${{ inputs.version }}
          ROLLOUT: ${{ inputs.rollout }}
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          abupdate publish --from beta --rollout "$ROLLOUT" --to "$PUBLISH_TO" --channel stable \
            --key env:SIGNING_KEY -- "$VERSION"

  # It fails when it halts a rollout, so that GitHub tells you.
  rollout:
    if: github.event.schedule == '41 */3 * * *' && vars.REPORTS
    runs-on: ubuntu-24.04
    environment: rollout
    steps:
      - uses: actions/checkout@v6
        with:
          ref: ${{ github.event.repository.default_branch }}
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          only: abupdate

      - name: Widen or halt
        env:
          REPORTS: ${{ vars.REPORTS }}
          ROLLOUT_KEY: ${{ secrets.ROLLOUT_KEY }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          mapfile -d "" ledgers < <(git ls-files -z '*.provisioned')
          abupdate rollout --to "$PUBLISH_TO" --channel stable --reports "$REPORTS" --job-key env:ROLLOUT_KEY \
            "${ledgers[@]/#/--ledger=}"

  refresh:
    if: github.event.schedule == '23 4 * * 1'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/install

      - name: Look for newer packages
        id: outdated
        run: sudo abupdate outdated || { test $? = 3 && echo found=yes >>"$GITHUB_OUTPUT"; }

      - name: Build with them, and test
        if: steps.outdated.outputs.found
        run: |
          sudo abupdate build --locked --from-git --no-image -o "$RUNNER_TEMP/before"
          sudo abupdate build --refresh --from-git --no-image
          sudo abupdate baseline --channel "$CHANNEL"
          sudo pytest

      - name: Propose the change
        if: steps.outdated.outputs.found
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          abupdate diff "$RUNNER_TEMP"/before/*.abu mkosi.output/*.abu | sed -n '1,400s/^/    /p' >"$RUNNER_TEMP/text"
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit -m "Refresh the packages" abupdate.lock abupdate.dates
          gh auth setup-git
          git push --force origin HEAD:refs/heads/refresh-packages
          gh pr create --head refresh-packages --title "Refresh the packages" --body-file "$RUNNER_TEMP/text" ||
            gh pr edit refresh-packages --body-file "$RUNNER_TEMP/text"

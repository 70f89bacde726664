name: Install abupdate
description: Installs what requirements.txt names

inputs:
  only:
    description: Of requirements.txt, install only the lines that have this word
    default: ""

runs:
  using: composite
  steps:
    - shell: bash
      env:
        ONLY: ${{ inputs.only }}
      run: |
        grep "^[^#]*$ONLY" requirements.txt >"$RUNNER_TEMP/requirements.txt"
        python3 -m venv "$RUNNER_TEMP/venv"
        "$RUNNER_TEMP/venv/bin/pip" install -r "$RUNNER_TEMP/requirements.txt"
        sudo ln -sf "$RUNNER_TEMP"/venv/bin/{abupdate,pytest} /usr/local/bin/

name: Install abupdate
description: Installs what requirements.txt names, and rclone for publishing

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/venv"
        "$RUNNER_TEMP/venv/bin/pip" install -r requirements.txt
        sudo ln -sf "$RUNNER_TEMP"/venv/bin/{abupdate,pytest} /usr/local/bin/
        command -v rclone || { sudo apt-get update && sudo apt-get install -y rclone; }

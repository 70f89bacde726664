# shellcheck shell=bash
# Sourced by the scripts here. Sets $checkout, and $python to a Python with the libraries and linters.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH=$checkout/updater

die() {
    echo "$0: $*" >&2
    exit 1
}

need_root() {
    [[ $checkout != /usr/* ]] || die "the tool tree hides /usr; move the checkout elsewhere"
    ((EUID == 0)) || die "this needs root; run it with sudo"
}

# Runs a command with the programs of the Debian 13 tool tree, which is made on first use.
in_tools() {
    "$python" -m abupdate.host "$@"
}

install_packages() {
    apt-get update || true # an unrelated archive may be out of reach
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "$@"
}

make_venv() {
    local usable='import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'
    if ! python3 -c "$usable" 2>/dev/null && ((EUID == 0)); then
        install_packages ca-certificates python3-venv
    fi
    python3 -c "$usable" 2>/dev/null || die "Python 3.11 or newer is needed, with the package python3-venv"
    echo "Installing Python libraries into $venv (once)"
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$checkout/ci/requirements.txt"
    touch "$venv/complete"
}

if ((EUID == 0)); then
    cache=${ABUPDATE_CACHE:-/var/cache/abupdate}
else
    cache=${XDG_CACHE_HOME:-$HOME/.cache}/abupdate
fi
mkdir -p "$(dirname "$cache")"
[[ -d $cache ]] || mkdir -m 700 "$cache"
# Thousands of short processes share their bytecode, and none of it lands in the checkout.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$cache/bytecode
venv=$cache/venv-$(sha256sum <"$checkout/ci/requirements.txt" | cut -c 1-16)
python=$venv/bin/python
(
    flock 9
    [[ -e $venv/complete && -x $python ]] || make_venv >&2
) 9>"$cache/venv.lock"

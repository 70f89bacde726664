# shellcheck shell=bash
# For the scripts that put files from $BUILDROOT into the initrd, which they gather in $root.
set -euo pipefail
umask 022
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

take() {
    local path
    for path; do
        install -D -m "$([[ -x $BUILDROOT$path ]] && echo 755 || echo 644)" "$BUILDROOT$path" "$root$path"
    done
}

take_programs() {
    local libraries
    libraries=$(mkosi-chroot ldd "$@" | grep -oP '^\s.*?\K/\S+' | sort -u)
    mapfile -t libraries <<<"$libraries"
    take "$@" "${libraries[@]}"
}

kernel_version() {
    local folders=("$BUILDROOT"/usr/lib/modules/*)
    if ((${#folders[@]} > 1)); then
        echo "abupdate: the release has several kernels. To replace Debian's, add the profile own-kernel." >&2
        return 1
    fi
    basename "${folders[0]}"
}

# known_modules FILE: those of its names that the kernel has as modules. Kernels differ in their drivers.
known_modules() {
    sed 's/\.ko.*//; s,.*/,,; y/-/_/' "$BUILDROOT/usr/lib/modules/$(kernel_version)/modules.dep" | grep -Fxf "$1"
}

take_modules() {
    local version modules
    version=$(kernel_version)
    modules=$(mkosi-chroot modprobe --set-version "$version" --show-depends --all "$@" |
        sed -n 's/^insmod \([^ ]*\).*/\1/p' | sort -u)
    mapfile -t modules < <(printf %s "$modules") # there are none if all is built in
    take "${modules[@]}" /usr/lib/modules/"$version"/modules.{builtin,builtin.modinfo,order}
    /usr/sbin/depmod --basedir "$root" "$version"
    rm "$root/usr/lib/modules/$version"/modules.{*.bin,builtin.modinfo,order,symbols} # BusyBox reads none of these
}

unpack() {
    cpio --extract --quiet --directory "$root" <"$1"
}

pack() (
    cd "$root"
    find . -exec touch --no-dereference --date="@$SOURCE_DATE_EPOCH" {} +
    find . -print0 | LC_ALL=C sort -z | cpio --create --null --quiet --format=newc --reproducible --owner=0:0 >"$1"
)

#!/bin/sh
# sandbox.sh SCRATCH COMMAND...: runs COMMAND with SCRATCH/tree as its root, in namespaces that the caller made.
# It can read the files that its user is likely to name. What it writes outside the release is thrown away.
set -eu
scratch=$1
tree=$1/tree
shift

# Mounts go only on real folders: making one would change the release, and a link could lead out of it.
is_folder() {
    [ -d "$tree$1" ] && [ "$(realpath "$tree$1")" = "$(realpath "$tree")$1" ]
}

show() {
    mount --bind -o ro "$1" "$tree$2"
}

! is_folder /proc || mount -t proc proc "$tree/proc"
! is_folder /sys || show /sys /sys
! is_folder /dev || mount --rbind /dev "$tree/dev"
# The release's own /var, which devices copy from.
! is_folder /usr/share/factory/var || mount --bind "$tree/usr/share/factory/var" "$tree/var"
for folder in /home /root /media /mnt; do
    if is_folder "$folder" && [ -d "$folder" ]; then
        mount --rbind -o ro=recursive "$folder" "$tree$folder"
    fi
done
for folder in /tmp /var/tmp; do
    if is_folder "$folder"; then
        layer=$scratch/throwaway$folder
        mkdir -p "$layer/upper" "$layer/work"
        chmod 1777 "$layer/upper"
        mount -t overlay -o "lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work" tmp "$tree$folder"
    fi
done

start=/
if is_folder /run; then
    # Empty, so that no package script finds the device's systemd and restarts a service.
    mount -t tmpfs -o mode=755 tmpfs "$tree/run"
    start=/run/cwd
    mkdir -p "$tree$start" "$tree/run/lock" "$tree/run/systemd/resolve"
    mount --no-canonicalize --bind -o ro . "$tree$start"
    [ ! -e /etc/resolv.conf ] || cp /etc/resolv.conf "$tree/run/systemd/resolve/stub-resolv.conf"
fi
# Not exec: the first process of a namespace ignores signals that others would die of.
unshare --root="$tree" --wd="$start" -- "$@"

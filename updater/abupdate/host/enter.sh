#!/bin/sh
# enter.sh TREE COMMAND...: runs COMMAND with TREE's /usr and /etc in place of the host's.
# Every other path stays as it is. Must be started in a mount namespace of its own.
set -eu
tree=$1
shift

mount --bind -o ro "$tree/etc" "$tree/etc"
for file in resolv.conf hosts ssl/certs/ca-certificates.crt; do
    [ ! -e "/etc/$file" ] || mount --bind -o ro "/etc/$file" "$tree/etc/$file"
done
mount --rbind "$tree/etc" /etc
mount --bind "$tree/usr" /usr

export PATH=/usr/sbin:/usr/bin ABUPDATE_TOOL_TREE="$tree"
hash -r
exec "$@"

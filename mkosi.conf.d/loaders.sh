#!/bin/sh
# 'abupdate build' compiles these in a tool tree of their own. Plain mkosi uses the host's compilers.
[ "$1" != final ] || exec "$SRCDIR/updater/abupdate/host/loaders/compile.sh" rpi_arm64 "$SRCDIR/loaders"

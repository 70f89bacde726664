#!/bin/sh
# Runs in the guest: announces the boot on a serial port, then runs the commands that arrive there.
# A request is "ID COMMAND" and its answer "ID STATUS OUTPUT ERRORS", with the texts in Base64.
# A command can send lines of its own to descriptor 3.
port='/dev/vport*p*'
! grep -qs Raspberry /proc/device-tree/model || port='/dev/ttyAMA*'
# shellcheck disable=SC2086 # a pattern
until set -- $port && [ -c "$1" ]; do sleep 0.2; done
exec <>"$1" >&0
[ ! -t 0 ] || stty raw -echo clocal
mkdir -p /run/test-agent/debug
cd /run/test-agent || exit

announce() {
    read -r arguments </proc/cmdline
    printf '\nboot %s\n' "$arguments"
}

announce

# QEMU empties its TLB at each switch between processes, and its CPU does little in a usual time slice.
if mount -t debugfs debugfs debug; then
    echo 100000000 >debug/sched/base_slice_ns
    echo NO_WAKEUP_PREEMPTION >debug/sched/features
    umount debug
fi 2>/dev/null

while read -r id command; do
    [ "$id" != announce ] || { announce && continue; }
    sh -c "$(echo "$command" | base64 -d)" 3>&1 </dev/null >out 2>err
    echo "$id $? $(base64 -w0 out) $(base64 -w0 err)"
done

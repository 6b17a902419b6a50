#!/bin/bash
# usage: with_arm.sh COMMAND...
#
# Runs COMMAND in the ssh rig, with the files of an Arm board in $QAIRT_TEST_ARM. The rig's
# /sys/devices is its own, so that a test can say which chip the board has.
set -eu

if [ "${1:-}" != --on-board ]; then
    exec bash "$(dirname "$0")/../../devices/rig/with_sshd.sh" bash "$0" --on-board "$@"
fi
shift
installed=$(cd "$(dirname "$0")/../../.." && pwd)/build/platforms/arm
rig=$QAIRT_TEST_RIG_FOLDER

mkdir "$rig/arm"
mount --bind "$installed" "$rig/arm"
trap 'umount -l "$rig/arm"' EXIT
mount -t tmpfs -o mode=755 none /sys/devices

QAIRT_TEST_ARM=$rig/arm IMAGE= "$@"

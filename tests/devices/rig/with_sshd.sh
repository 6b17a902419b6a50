#!/bin/bash
# usage: with_sshd.sh COMMAND...
#
# Runs COMMAND beside a real sshd that lets in rig@127.0.0.1:12222. Both get a network, process and
# mount namespace of their own, and the account exists only there.
set -eu

if [ "${1:-}" != --isolated ]; then
    exec unshare --net --pid --fork --mount-proc --kill-child bash "$0" --isolated "$@"
fi
shift
[ $$ = 1 ] || { echo "Not in a namespace of its own, so sshd is not started." >&2; exit 1; }
ip link set lo up

rig=$(mktemp -d)
trap 'umount -l "$rig/data/small"; rm -rf "$rig"' EXIT
chmod 755 "$rig"
mkdir -p -m 755 "$rig/home" "$rig/bin" "$rig/data" "$rig/data/local" "$rig/data/small"
mkdir -m 1777 "$rig/data/local/tmp"
chown 61234 "$rig/home"
mount -t tmpfs -o size=1m none "$rig/data/small"

(
    umask 077
    openssl rand -hex 12 >"$rig/password"
    echo "rig:$(openssl passwd -6 -in "$rig/password"):19000::::::" >"$rig/shadow"
)
# ssh finds its settings by the account, and not by HOME.
{ sed "/^root:/s#:/root:#:$rig:#" /etc/passwd; echo "rig:x:61234:65534::$rig/home:/bin/sh"; } >"$rig/passwd"
mount --bind "$rig/passwd" /etc/passwd
mount --bind "$rig/shadow" /etc/shadow
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd

ssh-keygen -q -t ed25519 -N '' -f "$rig/host_key"
ssh-keygen -q -t ed25519 -N '' -f "$rig/user_key"
echo "[127.0.0.1]:12222 $(cat "$rig/host_key.pub")" >"$rig/known_hosts"

/usr/sbin/sshd -f /dev/null -h "$rig/host_key" -E "$rig/sshd.log" \
    -o ListenAddress=127.0.0.1:12222 -o PidFile=none -o UsePAM=no -o StrictModes=no \
    -o AllowUsers=rig -o "AuthorizedKeysFile=$rig/user_key.pub" \
    -o "Subsystem=sftp internal-sftp" -o "SetEnv=PATH=$rig/bin:/usr/bin"
timeout 30 sh -c 'until ss -Hltn sport = :12222 | grep -q .; do sleep 0.05; done'

unset SSH_AUTH_SOCK
HOME=$rig QAIRT_TEST_RIG=ssh QAIRT_TEST_RIG_FOLDER=$rig "$@"

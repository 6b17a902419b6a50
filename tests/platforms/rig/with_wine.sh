#!/bin/bash
# usage: with_wine.sh COMMAND...
#
# Runs COMMAND beside a new Windows under Wine, in a network, process and mount namespace of their
# own. There, `windows-python` is Windows' Python, and an sshd lets in root@127.0.0.1:12223.
set -eu

if [ "${1:-}" != --isolated ]; then
    exec unshare --net --pid --fork --mount-proc --kill-child bash "$0" --isolated "$@"
fi
shift
[ $$ = 1 ] || { echo "Not in a namespace of its own, so sshd is not started." >&2; exit 1; }
ip link set lo up
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd

here=$(cd "$(dirname "$0")" && pwd)
installed=$(cd "$here/../../.." && pwd)/build/platforms/windows
rig=$(mktemp -d)
trap 'rm -rf "$rig"' EXIT
mkdir "$rig/bin" "$rig/.ssh" "$rig/prefix"

# Wine's own C runtime lacks functions that numpy calls, so all of Microsoft's is used.
runtime=ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait
cat >"$rig/bin/wine" <<END
#!/bin/sh
export WINEPREFIX="$rig/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="$runtime=n,b;winedbg.exe="
export LC_ALL=C.UTF-8 ORT_DISABLE_TELEMETRY=1 POWERSHELL_TELEMETRY_OPTOUT=1 TMPDIR="$rig"
export WINEPATH='C:\\python'
exec /usr/lib/wine/wine64 "\$@"
END
cat >"$rig/bin/windows-python" <<END
#!/bin/sh
exec "$rig/bin/wine" 'C:\\python\\python.exe' "\$@"
END
# Windows' sshd gives a command to cmd.exe, and its SFTP server calls a file /C:/folder/file.
cat >"$rig/bin/log-in" <<END
#!/bin/sh
[ "\$SSH_ORIGINAL_COMMAND" != sftp ] || exec bwrap --ro-bind /usr /usr --ro-bind /etc /etc \\
    --symlink usr/lib /lib --symlink usr/lib64 /lib64 --dev /dev \\
    --bind "$rig/prefix/drive_c" /C: /usr/lib/openssh/sftp-server
exec "$rig/bin/windows-python" -S "$here/log_in.py"
END
chmod +x "$rig"/bin/*
export PATH=$rig/bin:$PATH

WINEPREFIX=$rig/prefix TMPDIR=$rig /usr/lib/wine/wineserver64 --persistent
wine winecfg -v win10 >"$rig/wine.log" 2>&1 </dev/null
ln -s "$installed/python" "$rig/prefix/drive_c/python"
ln -s "$installed/powershell/powershell" "$rig/prefix/drive_c/pwsh"

ssh-keygen -q -t ed25519 -N '' -f "$rig/host_key"
ssh-keygen -q -t ed25519 -N '' -f "$rig/user_key"
echo "[127.0.0.1]:12223 $(cat "$rig/host_key.pub")" >"$rig/.ssh/known_hosts"
/usr/sbin/sshd -f /dev/null -h "$rig/host_key" -E "$rig/sshd.log" \
    -o ListenAddress=127.0.0.1:12223 -o PidFile=none -o UsePAM=no -o StrictModes=no \
    -o AllowUsers=root -o AuthenticationMethods=publickey \
    -o "AuthorizedKeysFile=$rig/user_key.pub" -o "Subsystem=sftp sftp" -o "ForceCommand=$rig/bin/log-in"
timeout 30 sh -c 'until ss -Hltn sport = :12223 | grep -q .; do sleep 0.05; done'

unset SSH_AUTH_SOCK
HOME=$rig QAIRT_TEST_WINE=$rig "$@"

"""What Windows' sshd does with a command: cmd.exe runs it, with pipes and a hidden console."""

import os
import subprocess
import sys

# Windows PowerShell 5.1 comes only with Windows, so PowerShell 7 takes its place.
program, _, arguments = os.environ["SSH_ORIGINAL_COMMAND"].partition(" ")
program = r"C:\pwsh\pwsh.exe" if program == "powershell" else program
pipes = {"stdin": sys.stdin, "stdout": sys.stdout, "stderr": sys.stderr}
command = f"cmd.exe /c {program} {arguments}"
sys.exit(subprocess.call(command, cwd="C:\\", creationflags=subprocess.CREATE_NO_WINDOW, **pipes))

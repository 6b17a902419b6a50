"""Scripts for Windows PowerShell 5.1."""

import base64
import re
import subprocess
from collections.abc import Mapping, Sequence

from qairt._core.errors import DeviceError
from qairt._targets.remote.shell import START_MARK, Shell

_MAX_COMMAND_LENGTH = 8191
_PROLOGUE = (
    "$ErrorActionPreference='Stop';$ProgressPreference='SilentlyContinue';"
    "[Console]::OutputEncoding=[Text.UTF8Encoding]::new($false);"
    "function say($t){[Console]::Out.WriteLine($t)};"
    f'say "{START_MARK}$PID";[Console]::Out.Flush();'
)


def quote(text: str) -> str:
    """Quote a literal. PowerShell also ends one at the four typographic single quotes."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def _list(texts: Sequence[str]) -> str:
    return f"@({','.join(map(quote, texts))})"


class PowerShell(Shell):
    """The shell of a Windows device."""

    def wrap(self, script: str) -> str:
        # An error that PowerShell printed itself would come as XML.
        failure = "[Console]::Error.WriteLine($_.Exception.Message);exit 1"
        body = f"{_PROLOGUE}try{{{script}}}catch{{{failure}}};exit 0"
        # Base64 means the same to cmd.exe and to PowerShell, either of which sshd may start.
        encoded = base64.b64encode(body.encode("utf-16-le")).decode()
        line = f"powershell -NoProfile -NonInteractive -InputFormat None -EncodedCommand {encoded}"
        if len(line) > _MAX_COMMAND_LENGTH:
            raise DeviceError(
                f"A command has {len(line)} characters, and Windows takes {_MAX_COMMAND_LENGTH}. "
                "Set QAIRT_DEVICE_DIR to a shorter path, or shorten platform_options."
            )
        return line

    def kill(self, process_id: int) -> str:
        return f"taskkill /F /T /PID {process_id}"

    def launch(
        self, arguments: Sequence[str], folder: str, search: Mapping[str, Sequence[str]]
    ) -> str:
        variables = "".join(
            f"$env:{name}={quote(';'.join(folders) + ';')}+$env:{name};"
            for name, folders in search.items()
        )
        # The call operator would read the program's output as text, and quote arguments wrongly.
        return (
            f"{variables}$s=[Diagnostics.ProcessStartInfo]::new("
            f"{quote(arguments[0])},{quote(subprocess.list2cmdline(arguments[1:]))});"
            f"$s.UseShellExecute=$false;$s.WorkingDirectory={quote(folder)};"
            "$p=[Diagnostics.Process]::Start($s);$p.WaitForExit();exit $p.ExitCode"
        )

    def survey(self) -> str:
        key = "HKLM:/HARDWARE/DESCRIPTION/System/CentralProcessor/0"
        return (
            # PROCESSOR_ARCHITECTURE tells an x64 process on a Snapdragon that it runs on AMD64.
            "if($env:PROCESSOR_IDENTIFIER -match 'ARM'){say 'machine=aarch64'}"
            "else{say 'machine=x86_64'};"
            "Get-Command python,python3,py -CommandType Application -ErrorAction Ignore|"
            'ForEach-Object{say "python=$($_.Source)"};'
            f'say "chip=$((Get-ItemProperty {key} -ErrorAction Ignore).ProcessorNameString)"'
        )

    def claim_folder(self, parent: str | None) -> str:
        return (
            f"$d=[IO.Directory]::CreateDirectory({quote(parent) if parent else '$env:LOCALAPPDATA'}"
            "+'/qairt-device-'+$env:USERNAME).FullName;say \"folder=$($d.Replace('\\','/'))\";"
            'Get-ChildItem -LiteralPath "$d/tmp" -ErrorAction Ignore|'
            "Where-Object LastWriteTime -lt (Get-Date).AddDays(-1)|"
            "Remove-Item -Recurse -Force -ErrorAction Ignore"
        )

    def make_folder(self, folder: str) -> str:
        return f"$null=[IO.Directory]::CreateDirectory({quote(folder)})"

    def remove(self, folder: str) -> str:
        return f"$d={quote(folder)};if([IO.Directory]::Exists($d)){{[IO.Directory]::Delete($d,1)}}"

    def list_sizes(self, folder: str) -> str:
        return (
            f"$d={quote(folder)};if([IO.Directory]::Exists($d)){{say 'size=0';"
            "try{[IO.Directory]::SetLastWriteTimeUtc($d,[DateTime]::UtcNow)}catch{};"
            "Get-ChildItem -LiteralPath $d -File -Force|"
            'Where-Object Length|ForEach-Object{say "size=$($_.Length)"}}'
        )

    def idle(self) -> str:
        return "$null=[Console]::OpenStandardInput().ReadByte()"

    def pin(self, root: str, holder: int, keys: Sequence[str]) -> str:
        return (
            f"if(Get-Process -Id {holder} -ErrorAction Ignore){{$d={quote(f'{root}/pins')};"
            f"$null=[IO.Directory]::CreateDirectory($d);foreach($k in {_list(keys)})"
            f"{{[IO.File]::WriteAllText(\"$d/$k.{holder}\",'')}};say 'holder={holder}'}}"
        )

    def unpin(self, root: str, holder: int, keys: Sequence[str]) -> str:
        return (
            f"$d={quote(root)};foreach($k in {_list(keys)})"
            f'{{[IO.File]::Delete("$d/pins/$k.{holder}")}}'
        )

    def list_sets(self, root: str) -> str:
        return (
            f'$d={quote(root)};Get-ChildItem -LiteralPath "$d/pins" -File -ErrorAction Ignore|'
            "Where-Object Extension -match '^[.][0-9]{1,9}$'|ForEach-Object{"
            "if(Get-Process -Id $_.Extension.Substring(1) -ErrorAction Ignore)"
            '{say "pin=$($_.Name)"}else{$_.Delete()}};'
            "Get-ChildItem -LiteralPath $d -Directory|Sort-Object LastWriteTimeUtc -Descending|"
            "ForEach-Object{$n=0;try{foreach($f in $_.GetFiles()){$n+=$f.Length}}catch{};"
            'say "set=$([long][Math]::Ceiling($n/1024)) $($_.Name)"}'
        )

    def evict(self, root: str, keys: Sequence[str]) -> str:
        # Windows also refuses to move a folder in which a file is open.
        return (
            f'$d={quote(root)};$null=[IO.Directory]::CreateDirectory("$d/tmp");'
            '$null=[IO.Directory]::CreateDirectory("$d/pins");'
            'function pinned($k){[IO.Directory]::GetFiles("$d/pins","$k.*").Length};'
            f'foreach($k in {_list(keys)}){{if(pinned $k){{continue}};$t="$d/tmp/$k.$PID";'
            'try{[IO.Directory]::Move("$d/$k",$t);'
            'if((pinned $k) -and -not [IO.Directory]::Exists("$d/$k"))'
            '{[IO.Directory]::Move($t,"$d/$k")}else{[IO.Directory]::Delete($t,1)}}catch{}}'
        )

    def list_first_results(self, folder: str) -> str:
        return (
            f"$d={quote(folder)};[IO.Directory]::EnumerateFiles($d,'*','AllDirectories')|"
            "ForEach-Object{$f=$_.Substring($d.Length+1).Replace('\\','/');"
            "if($f -match '(^|/)Result_0/'){say \"file=$f\"}}"
        )

    def copy_known(self, root: str, tag: str, name: str, folder: str) -> str:
        return (
            f"foreach($d in [IO.Directory]::GetDirectories({quote(root)})){{"
            f"$f=$d+{quote('/' + name)};"
            f"if([IO.File]::Exists($d+{quote('/' + tag)}) -and [IO.File]::Exists($f))"
            f"{{[IO.File]::Copy($f,{quote(f'{folder}/{name}')});break}}}}"
        )

    def digest(self, folder: str, name: str, tag: str) -> str:
        return (
            f"$f={quote(f'{folder}/{name}')};if([IO.File]::Exists($f)){{"
            f"[IO.File]::WriteAllText({quote(f'{folder}/{tag}')},'');"
            'say "sha256=$((Get-FileHash -LiteralPath $f -Algorithm SHA256).Hash)"}'
        )

    def publish(self, partial: str, folder: str) -> str:
        return (
            f"$p={quote(partial)};$d={quote(folder)};try{{[IO.Directory]::Move($p,$d)}}"
            "catch{if(-not [IO.Directory]::Exists($d)){throw};[IO.Directory]::Delete($p,1)}"
        )

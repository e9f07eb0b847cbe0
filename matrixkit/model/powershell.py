"""PowerShell scripts that fail when one of their commands does."""

from __future__ import annotations

import re
from collections.abc import Sequence

PROGRAM = ("pwsh", "-NoLogo", "-NoProfile", "-NonInteractive", "-File")
_NAMES_ARGUMENTS = re.compile(r"[$@]\{?args\b", re.IGNORECASE)
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"(?:`.|[^"`])*"|`.|(?<!\S)#[^\n]*""", re.DOTALL)
_NO_COMMAND = re.compile(r"""[$\['"]|(?:exit|return|throw)\b""", re.IGNORECASE)
# The user's text is compiled apart, so that it can begin with `using` or `param`, and so that
# errors give its own line numbers.
_LOADER = r"""#requires -Version 7.4
$global:ErrorActionPreference = 'Stop'
$global:PSNativeCommandUseErrorActionPreference = $true
$global:ProgressPreference = 'SilentlyContinue'
$PSStyle.OutputRendering = 'PlainText'
try { [Console]::OutputEncoding = [Text.UTF8Encoding]::new($false) } catch { }
try {
    # Only an argument that is written in quotes is safe from the expansion of * and ~.
    $mkRoot = [scriptblock]::Create($mkText).Ast
    $mkUses = $mkRoot.FindAll({
        $args[0] -is [Management.Automation.Language.VariableExpressionAst] -and
        $args[0].VariablePath.UserPath -eq 'args'
    }, $false)
    if (-not $mkUses.Where({ $_.Parent.GetType().Name -eq 'AssignmentStatementAst' })) {
        $mkPassed = $mkUses.Where({ $_.Splatted }).Extent
        foreach ($mkUse in $mkPassed | Sort-Object -Descending StartOffset) {
            $mkText = $mkText.Remove($mkUse.StartOffset, 5).Insert($mkUse.StartOffset, $mkQuoted)
        }
    }
    # Another script's `exit 1` is no error to PowerShell, so a check follows each call of one.
    $mkEnds = [scriptblock]::Create($mkText).Ast.FindAll({
        $args[0] -is [Management.Automation.Language.CommandAst] -and
        $args[0].CommandElements[0].Extent.Text -match '\.ps1[''"]?$'
    }, $true) | ForEach-Object {
        $mkNode = $_
        while ($mkNode.Parent.GetType().Name -notlike '*BlockAst') { $mkNode = $mkNode.Parent }
        $mkNode.Extent.EndOffset
    }
    foreach ($mkEnd in $mkEnds | Sort-Object -Descending -Unique) {
        $mkText = $mkText.Insert($mkEnd, '; if (-not $? -and $LASTEXITCODE) ' +
            '{ throw "a script ended with exit code $LASTEXITCODE" }')
    }
    & ([scriptblock]::Create($mkText)) @mkArguments
} catch {
    $mkWhere = $_.InvocationInfo
    $mkLine = if (-not $mkWhere.ScriptName) { "line $($mkWhere.ScriptLineNumber): " }
    [Console]::Error.WriteLine("error: $mkLine$($_.Exception.Message)")
    $mkIsNative = $_.Exception.GetType().Name -eq 'NativeCommandExitException'
    exit $(if ($mkIsNative) { $_.Exception.ExitCode } else { 1 })
}
"""


def with_arguments(commands: Sequence[str]) -> Sequence[str] | None:
    """Make the commands use their arguments. None if where those belong would be a guess."""
    if any(_NAMES_ARGUMENTS.search(_without(command, "'#")) for command in commands):
        return commands
    command, bare = _without(commands[0], "#").strip(), _without(commands[0], "#'\"`").strip()
    operators = re.sub(r"^&|>&", "", bare)
    is_simple = not _NO_COMMAND.match(command) and not re.search(r"[;|&(){}\n]", operators)
    return [f"{command} @args"] if is_simple and len(commands) == 1 else None


def text(commands: Sequence[str], args: Sequence[str]) -> str:
    """Write the script with its arguments in it, as `pwsh -File` would split `-a:b`."""
    quoted = [literal(each) for each in args]
    given = {
        "mkText": literal("\n".join(commands)),
        "mkArguments": f"@({', '.join(quoted)})",
        "mkQuoted": literal(" ".join(quoted)),
    }
    return "".join(f"${name} = {value}\n" for name, value in given.items()) + _LOADER


def literal(value: str) -> str:
    # PowerShell takes typographic quotes for plain ones.
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value) + "'"


def _without(command: str, openers: str) -> str:
    return _QUOTED_OR_COMMENT.sub(lambda m: "" if m[0][0] in openers else m[0], command)

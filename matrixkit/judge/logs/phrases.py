"""What the wording of a line tells: of work going on, of recovery, or of another's failure."""

from __future__ import annotations

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_SIGNAL, _NUMBER = r"SIG(?:KILL|SEGV|BUS|ILL|FPE)", r"(?:9|11|7|4)\b"
# A process was killed from outside, or by the processor, and could say nothing itself.
KILLED = _any_of(
    rf"Signal \d+ \({_SIGNAL}\)|(?:with|by|on) (?:signal:? |<Signals\.)(?:{_SIGNAL}|Killed)",
    rf"\b(?:exit ?code|with code|code =):? -{_NUMBER}|(?:with|by|on) signal {_NUMBER}",
    r"(?:^|\d |: )Killed(?:$|  )|\boom[-_]kill|Out Of Memory$",
    r"DUE TO (?:TIME LIMIT|PREEMPTION|NODE FAILURE)",
)
_ANOTHER = (
    r"\b(?:(?:an)?other|one of the|a peer|a remote) (?:rank|task|process|worker|node|host)\w*"
)
# A process noticed that another had died or was stuck.
PEER = _any_of(
    r"(?i:connection (?:reset|closed) by (?:remote )?peer|connection refused|broken ?pipe)",
    r"ConnectionRe(?:set|fused)Error|RemoteDisconnected|ServerDisconnected|APIConnectionError",
    r"\bEOFError$|ConnectError|RemoteProtocolError|Cannot connect to host|Socket closed",
    r"NCCL (?:[Ee]rror|communicator|watchdog|timeout)|\bnccl\w+Error|[Ww]atchdog (?:caught|thread)",
    r"Dist(?:Store|Network)Error|Rendezvous\w+Error|TCPStore|[Ss]ocket Timeout|gloo/transport",
    r"[Ff]ailed to recv|retrieving ncclUniqueId|monitoredBarrier|store based barrier|wait timeout",
    r"BrokenBarrierError|\bqueue\.Empty|_queue\.Empty|^(?:[\w.]+\.)?TimeoutError:?$|RPC call to",
    r"(?i:coordination ?service)|distributed service detected|[Bb]arrier timed out",
    r"default process group twice|collective operation timeout|Timed out waiting",
    rf"(?i:{_ANOTHER} (?:has |have )?(?:died|failed|crashed|exited))",
    rf"(?i:(?:exception|error|failure|signal) (?:on|in|from) {_ANOTHER})",
    r"InternalServerError|assert (?:50[0234] == 200|200 == 50[0234])|\b50[0234] != 200",
    r"Some NCCL operations|taking the entire process down",
)
# NCCL's watchdog may be the first to see a fault of its own rank.
OWN_FAULT = re.compile(r"exception: (?:CUDA|HIP) error")
_PART = r"(?:[Ww]orker|[Ss]erver|[Ee]ngine|[Aa]ctor|[Cc]hild|[Rr]ank|(?:[Ss]ub)?[Pp]rocess)\w*"
# A launcher, build tool or test runner says that something under it failed.
SUMMARY = _any_of(
    r"ChildFailedError|CalledProcessError|Process(?:Raised|Exited)Exception|SignalException",
    r"Engine(?:Dead|Generate)Error|Engine core init|EngineCore encountered|Background loop",
    r"Ray(?:Task|Actor)Error|Actor(?:Died|Unavailable)Error|WorkerCrashedError|TuneError",
    r"(?:TrainingFailed|WorkerGroup)Error|Broken(?:Process|Thread)Pool|TerminatedWorkerError",
    r"ExceptionGroup|RemoteTraceback|CancelledError|KeyboardInterrupt|SystemExit: \d+$",
    rf"\b{_PART}\b[^:]{{0,50}} (?:(?:has |have )?(?:died|crashed|exited|terminated|is dead)"
    r"|failed(?: to (?:start|become)|\.?$| with (?:exit|code|status))|initialization failed"
    r"|(?:did not|didn't|never) (?:start|become|became|come|came|respond)|not (?:ready|up))",
    r"[Ss]ee (?:the )?(?:root cause|stack trace|logs?|errors?|output) above|[Ss]ee above for",
    r"non-zero exit|failed \(exitcode|exits with return code|\bexit(?:ed)?(?: with)?"
    r" (?:exit )?(?:code|status)\b|assert .{0,80}\b(?:returncode|exit_?code)\b|assert -?\d+ == 0$",
    r"^pip\._(?:vendor\.resolvelib|internal\.exceptions)\.",
    r"with return ?code|\(exit \d+\)|\bSession \S+ failed",
    r"Fatal Python error: Aborted|Aborted(?: +\(core dumped\)|$)|SIG(?:ABRT|TERM)\b|MPI_ABORT",
    r"terminate called (?:without|recursively)|Sending process \d+ closing|Killing subprocess",
    r"make(?:\[\d+\])?: \*\*\* (?!No rule)|ninja: build stopped|^FAILED: \S+\.o\b|collect2: error",
    r"subprocess-exited-with-error|metadata-generation-failed|did not run successfully",
    r"Failed (?:building|to build)|Could not build wheels|could not compile|\d+ errors? generated",
    r"errors? detected in the compilation|Configuring incomplete|^srun: |^pdsh@|^FAILED \(",
    r"^mpi(?:run|exec) |^prterun |Primary job +terminated|Command .* failed|ERROR conda\.cli",
    r"^(?:ERROR: )?[Jj]ob failed|Error executing job with overrides",
    r"torch_extensions/\S+\.so: cannot open|ResolutionImpossible: for help|failed to solve: ",
)
# These come of something that an earlier download should have brought.
MISSING = _any_of(
    r"FileNotFoundError|No such file or directory|No module named|command not found|BadZipFile",
    r"not in gzip format|does not appear to have a file|[Uu]nexpected end of file|does not exist",
    r"Resource \S+ not found|Can't find model|Dataset not found",
    r"(?i:truncated|incomplete)|Ran out of input|failed finding central directory",
)
ASSERTION = re.compile(r"AssertionError\b|assert |.*\bAssertion .*failed")
# Whatever its message quotes, the machine did not raise one of these.
BUG = re.compile(
    r"(?:Assertion|Key|Type|Index|Attribute|Name|UnboundLocal|ZeroDivision|Syntax|Indentation"
    r"|NotImplemented|Recursion)Error\b|assert "
)
# A script's own check.
FAILED_CHECK = re.compile(
    r"(?i:(?:check |test |\[ *)?fail(?:ed|ure)?\b *[:!\]](?! \S+\.o\b))|FAIL [A-Z][a-z]"
)
VERDICT = re.compile(
    r"(?i)\btoo (?:low|high|slow)\b|\b(?:below|above|exceeds) (?:the )?(?:threshold|tolerance|\d)"
    r"|\bmismatch\b|\bdo(?:es)? not match|\bregression\b.{0,20}\b(?:found|detected)|\bdiverged\b"
    r"|\bdid not match\b|\bexpected\b.{1,60}\b(?:got|measured|actual)\b"
)
# A tool's line that leaves no doubt that it is about the code or its settings.
DEFINITE = _any_of(
    ASSERTION.pattern,
    BUG.pattern,
    rf"(?i:{VERDICT.pattern.removeprefix('(?i)')})",
    r"^(?:Value|Runtime)Error: |\berror: (?:unrecognized|argument|the following|invalid)",
    r"from versions: |Unable to locate package|PackagesNotFound|No solution found|ResolutionImposs",
    r"\b40[134]\b.{0,20}(?:Not Found|Forbidden|Unauthorized)|error: 40[134]\b",
)
FETCHING = re.compile(
    r"(?i)download|fetch|install|clon(?:e|ing)|\bpull|updat|resolv|request|\bimage\b|\bto get\b"
    r"|\bload|\bstart|launch"
)
# What a script does after its work, whether that failed or not.
REPORTING = re.compile(
    r"(?i)upload|report|notif|clean_?up|tear_?down|webhook|codecov|curl .*-[TF] "
)

RETRY = re.compile(
    r"(?i)\bretr(?:ying|ied|y (?:in|after) \d|y #?\d)|will (?:be )?retr|(?:ing|will try) again"
    r"|\brestarting\b|trying to resume|\(attempt \d|\battempt \d+ ?(?:/|of)"
)
RECOVERY = re.compile(
    r"(?i)\b(?:falling|falls|fell|will fall) back|\bfallback\b|\b(?:recovered|succeeded)\b"
    r"|\b(?:continuing|ignoring|ignored|skipping|skipped|proceeding|resuming|disabling)\b"
    r"|\b(?:using|trying|will use)\b.{0,60}\binstead|\b(?:reducing|halving|lowering)\b"
    r"|non-?fatal|\boptional\b|\bexpected (?:error|failure|exception)|as expected|, using\b"
    r"|\busing the \w+ (?:implementation|version|path|backend|kernel)"
    r"|\binstalling it\b|\btrying (?!to\b)"
)
WARNING = re.compile(
    r"Warning:|\bWARN(?:ING)?\b|^ *(?:\[?[Ww]arning\b|W: |SKIPPED |XFAIL |\[?W\d* )"
)
_WARNING_PREFIX = re.compile(r"\bWARN(?:ING)?\b|\bW\d{3,4} |\[W |\bDEBUG\b")
PROGRESS = re.compile(
    r"(?i)\b(?:step|epoch|iter(?:ation)?|batch|episode)s?\b[\"':=# \[]{1,4}\d|\bloss\b[\"':= ]+\d"
    r"|\d%\||\d(?:it/s|s/it)|\bsuccessfully (?:installed|loaded)|\b200 OK\b"
    r"|\.\.\. ok$|\bPASSED\b|^OK$|^Collecting |\bsaved \[\d|startup complete|test session starts"
)
_LOGGED = re.compile(
    r"\W{0,2}(?:\d{2,4}[-/]\d\d|\d\d:\d\d:\d\d|[IWEF]\d{0,4} \d|(?:INFO|DEBUG|WARNING|ERROR)\b)"
    r"|\++ \S|wandb: |Exception (?:ignored|in thread)|"
    r"Process [\w :-]+:$|--- worker \d|={20}|MPI_ABORT"
)
_LEVEL = re.compile(r"\b(?:WARNING|ERROR|CRITICAL)\b")
_FAILURE = re.compile(
    r"(?i:fail|bad|invalid|corrupt|raised|traceback|problem"
    r"|could ?n|can ?no?'?t|unable|unavailable)|[Ee]rror|[Ee]xception"
)
# What programs print on their way out: stacks, rulers, advice, and the words of a shutdown.
_PARTING = re.compile(
    r"\s|[\W_]*$|frame #|#\d+ |wandb: |\[[\w.-]+:\d+[\]:]|[│╭╰×]|[-=*_!]{3}|\d+: "
    r"|\++ |\[notice\]|.{0,60}\bfailed\W*$"
    r"|.*?(?:NCCL|https?://|most recent call|[Ee]xception|\bThe above\b|Extension modules"
    r"|(?i:\b(?:please|you|your|try|see|hint|note|consider|make sure|might|may|should|for more"
    r"|shut(?:ting)? ?down|clean(?:ing)? ?up|exit(?:ing)?|terminat\w+|abort\w*|stopp\w+|kill\w*"
    r"|destroy\w*|finished server|elapsed|set \w+=)\b))"
)
# A line with so many plain words, that no logger wrote, is more of some message.
_WORDS_OF_PROSE = 8
# In a string's repr, a whole traceback is on one line.
QUOTED_TRACEBACK = re.compile(r"call last\):\\n")


def is_consequence(title: str) -> bool:
    """Whether the error only passes on, or follows from, a failure somewhere else."""
    title = title[:600]
    if OWN_FAULT.search(title):
        return False
    if (BUG.match(title) and not ASSERTION.match(title)) or title.startswith("ValueError"):
        return False
    return bool(SUMMARY.search(title) or KILLED.search(title) or PEER.search(title))


def logs_a_failure(text: str) -> bool:
    """Whether it is a logger's record of the kind that a caught error's traceback follows."""
    return bool(_LEVEL.search(text[:80]) and _FAILURE.search(text) and not is_consequence(text))


def makes_light_of(text: str) -> bool:
    """Whether the line above a traceback says that the error will not end the program."""
    is_logged_warning = WARNING.search(text) and "Warning: " not in text
    return bool(RECOVERY.search(text) or (is_logged_warning and _FAILURE.search(text)))


def is_warning(prefix: str, text: str) -> bool:
    return bool(_WARNING_PREFIX.search(prefix) or WARNING.search(text))


def may_go_on(text: str) -> bool:
    """Whether the line may be more of the message above it, and not something new."""
    return not (_LOGGED.match(text) or PROGRESS.search(text) or FAILED_CHECK.match(text))


def work_shown_by(text: str) -> int:
    """How strongly a line shows that the program is still at work: 0, 1 or 3."""
    text = text[:400]
    if PROGRESS.search(text) and not text.startswith(("  ", "\t", "wandb: ")):
        return 3
    if not _LOGGED.match(text) and len(re.findall(r"\b[a-z]{2,}\b", text)) >= _WORDS_OF_PROSE:
        return 0
    return 0 if _PARTING.match(text) or WARNING.search(text) or is_consequence(text) else 1

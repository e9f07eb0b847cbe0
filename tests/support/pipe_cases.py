"""Scripts with pipes: some with the colour that each must have as a cell, and generated ones."""

import random
from dataclasses import dataclass

BIG = "{ echo loss nan; seq 200000; } > big\n"
FILES = {
    "last.sh": "false | tee log\n",
    "strict.sh": "set -e\nfalse | tee log\ntouch reached\n",
    "lib.sh": "helper() {\n  false | tail\n}\n",
}
_RED = {
    "nan found by a reader that stops": BIG + "if cat big | grep -q nan; then exit 1; fi",
    "tee": "false | tee log",
    "tail": "false | tail",
    "middle stage": "echo a | false | cat",
    "both streams": "false |& tee log",
    "errexit": "set -e\nfalse | tee log\necho on",
    "errexit on one line": "set -e; false | tee log; echo on",
    "failure before head": "set -e\n(echo a; exit 3) | head -1\necho on",
    "SIGPIPE from elsewhere": "sh -c 'kill -PIPE $$' | tee log",
    "if, red on failure": "if false | tee log; then echo ok; else exit 1; fi",
    "if, red on success": "if false | tee log; then exit 1; fi",
    "if not": "if ! false | tee log; then\n  exit 1\nfi",
    "then on its own line": "if false | tee log\nthen\n  echo ok\nelse\n  exit 1\nfi",
    "not": "! false | tee log",
    "not, of a subshell": "! (false | tee log)",
    "and": "false | tee log && echo ok",
    "or exit": "false | tee log || exit 1\necho on",
    "or a flag": "false | tee log || failed=1\nexit ${failed:-0}",
    "continued lines": "false \\\n  | tee log \\\n  || exit 1\necho on",
    "pipe at the line's end": "false |\n  tee log || exit 1\necho on",
    "quotes": "sh -c 'true; exit 1' | tee 'a;b' \"c)\" || exit 1\necho on",
    "status kept": "false | tee log\nstatus=$?\necho on\nexit $status",
    "status passed": "false | tee log\nexit $?",
    "bare exit": "false | tee log\nexit",
    "function": "f() { false | tee log; }\nf",
    "function returns": "f() {\n  false | tee log\n  return\n}\nf || exit 1\necho on",
    "function in if": "f() { false | tee log; }\nif f; then exit 1; fi",
    "functions in errexit": "set -e\nf() { false | tee log; }\ng() { f; }\ng\necho on",
    "inside a function": "set -e\nf() {\n  false | tee log\n  echo on\n}\nf",
    "sourced": ". ./lib.sh\nhelper",
    "sourced last": ". ./last.sh",
    "subshell": "(false | tee log)",
    "subshell in errexit": "set -e\n(cd .; false | tee log)\necho on",
    "subshell in if": "if (false | tee log); then exit 1; fi",
    "group": "{ false | tee log; } || exit 1\necho on",
    "piped group": "{ false | tee log; } | cat",
    "piped loop": "for i in 1; do false; done | tee log",
    "into a loop": "false | while read -r line; do :; done",
    "end of a loop": "for i in 1 2; do\n  false | tee log\ndone",
    "assignment": "set -e\nx=$(false | tee log)\necho on",
    "assignment in if": "if x=$(false | tail); then exit 1; fi",
    "background": "false | tee log &\nwait $!",
    "background, still running": "(sleep 0.3; false) | tee log &\nwait $! || exit 1\necho on",
    "background, in if": "false | tee log &\nif wait $!; then exit 1; fi",
    "background, in bash -c": "bash -c '(sleep 0.3; false) | tee log & wait $!'",
    "background function": "f() { false | tee log; }\nf &\nwait $!",
    "background subshell": "(false | tee log) &\nwait $!",
    "script": "bash last.sh",
    "script in if": "if bash last.sh; then exit 1; fi",
    "script, negated": "! bash last.sh",
    "script that ends early": "bash strict.sh\necho on",
    "script behind another program": "env timeout 60 bash last.sh",
    "script behind sh": "sh -c 'bash last.sh || exit 1'",
    "script after exec": "exec sh -c 'bash last.sh || exit 1'",
    "exec of a script": "exec bash last.sh",
    "bash -c": "bash -c 'false | tee log'",
    "bash -c in if": "if bash -c 'bash -c \"false | tee log\"'; then exit 1; fi",
    "exported function": "f() { false | tee log; }\nexport -f f\nbash -c f",
    "tested on standard input": "bash <<END\nfalse | tee log || exit 0\necho on\nEND",
    "standard input": "echo 'false | tee log' | bash",
    "eval": "eval 'false | tee log'",
    "eval in if": "run='false | tail'\nif eval \"$run\"; then exit 1; fi",
    "piped group after a trap": "trap 'echo bye' EXIT\n{ false; } | tee log",
    "exit trap": "trap 'echo bye' EXIT\nfalse | tee log",
    "exit trap that passes the status": "trap 'status=$?; exit $status' EXIT\nfalse | tee log",
    "exit trap taken away": "trap 'echo bye' EXIT\ntrap - EXIT\nfalse | tee log",
    "bare exit in an exit trap": "set -e\ntrap 'true; exit' INT EXIT\nfalse",
    "bare exit in a trap's function": "c() { true; exit; }\ntrap c 0\n(trap c EXIT; false)",
    "bare return in a trap": "c() { true; return; }\ntrap 'c || exit 5; exit 0' ERR\nfalse",
    "bare exit after a pipe": "trap 'true; exit' EXIT\nfalse | tee log",
    "error trap": "trap 'exit 1' ERR\nfalse | tee log\necho on",
    "after a trap has run": "trap 'echo got' USR1\nkill -USR1 $$\ntrue\nfalse | tee log",
    "before a subshell": "set -e\nfalse | tee log\n(cd .; true)\necho on",
    "function before a subshell": "set -e\nf() { false | tee log; }\nf\n(true)\necho on",
    "the same reader twice": "set -e\n(false) | tee -a log\n(true) | tee -a log",
    "status in braces": "false | tee log\nstatus=${?}\nexit $status",
    "status in a file": "false | tee log\necho $? > status\nexit $(cat status)",
    "a list of failures": "false | tee log || echo it >> failures\n[ ! -s failures ]",
    "into a loop, tested": "false | while read -r x; do\n  echo $x\ndone || exit 1\necho on",
    "debug trap": "trap 'true' DEBUG\nfalse | tee log",
    "after an ignored one": "false | cat\nfalse | tee log",
    "after cd": "mkdir -p sub\ncd sub\nfalse | tee log || exit 1\necho on",
    "strict mode": "set -eux\nIFS=$'\\n\\t'\nfalse | tee log\necho on",
    "options restored": 'saved=$(set +o)\neval "$saved"\nfalse | tee log',
    "POSIX mode": "set -o posix\ntrap - EXIT\nfalse | tee log",
    "redirected": "exec >out 2>&1\nfalse | tee log",
    "own pipefail": "set -o pipefail\nseq 200000 | head -1",
}
_GREEN = {
    "head": "set -e\nseq 200000 | head -1",
    "head in the background": "set -e\nyes | head -1 &\nwait $!",
    "another job's failure": "set -e\nfalse | cat &\ntrue | cat &\nwait $!\nwait",
    "a subshell's exit trap": "trap 'touch a' EXIT\n(trap 'touch b' EXIT; :|:)\nls b && ! ls a",
    "yes": "set -e\nyes | head -1 | tee log\necho on",
    "through tee": "set -e\nseq 200000 | tee log | head -1",
    "found by a reader that stops": BIG + "if cat big | grep -q nan; then :; else exit 1; fi",
    "head in an assignment": 'set -e\nx=$(seq 200000 | head -1)\n[ "$x" = 1 ]',
    "status unused": "false | tee log\necho on",
    "status only printed": "false | tee log\necho status $?",
    "unused, before a condition": "false | cat\nif true | cat; then :; fi",
    "unused, before a loop": "false | cat\nfor i in 1; do\n  true\ndone",
    "unused, before a function": "f() { true; }\nfalse | cat\nif f; then :; fi",
    "unused, before a subshell": "false | cat\nif (true | cat); then :; fi",
    "unused on one line": "false | cat; if true | tail; then :; fi",
    "or true": "set -e\nfalse | tee log || true\ntrue | cat\necho on",
    "or true, last": "set -e\nfalse | tee log || :",
    "or true after eval": "set -e\neval 'false | tee log' || true\nyes | head -1",
    "or true after a loop": "set -e\nfalse | while read -r x; do\n  if :; then :; fi\ndone || true",
    "or true after a piped group": "set -e\nfalse | { cat; } || true\nfalse | (cat) || true",
    "or echo to stderr": "set -e\nfalse | cat || echo 'a > b' >&2",
    "list of a loop": "set -e\nfor x in $(false | sort); do :; done\necho on",
    "function's output": "set -e; f() { false | sort; }; while read -r x; do :; done < <(f); :",
    "unused function before a subshell": "f() { false | cat; }\nf\n(true)",
    "read-only names": "set -e\nreadonly depth=1 file=1 status=1\nfalse | cat || true\necho on",
    "bare exit in an exit trap, after a pass": "trap 'false; exit' EXIT\ntrue",
    "error trap taken away": "trap 'exit 1' ERR\ntrap - ERR\nfalse\nfalse | cat\necho on",
    "trap's line": "trap '[ $? = 3 -a $LINENO = $n ] && exit 0' ERR\nn=$LINENO; (exit 3)\nfalse",
    "traps restored": "trap 'exit 0' EXIT\nold=$(trap -p EXIT)\ntrap - EXIT\neval \"$old\"\nfalse",
    "or true after an array": "set -e\nall=($(false | sort)) || true",
    "returns 0": "set -e; f() { false | sort; return 0; }; f || true",
    "logged server is stopped": "set -e\nsleep 60 | tee log &\nkill $(jobs -p)\nwait $!",
    "no traps are listed": '[ -z "$(trap -p EXIT DEBUG RETURN)" ]',
    "own traps are listed": 'trap a USR1\n[ "$(trap -p USR1)" = "trap -- \'a\' SIGUSR1" ]',
    "trap is extended": 'trap : 0\ntrap "$(trap -p EXIT | cut -d\\\' -f2); exit 0" EXIT\nfalse',
    "list in backticks": "for x in `false | sort`; do :; done\necho on",
    "or true on standard input": "bash -e <<END\nfalse | tee log || true\necho on\nEND",
    "or echo": "set -e\nfalse | tail -5 || echo none",
    "or true after a group": "set -e\n{ false | cat; } || true",
    "or true after a subshell": "set -e\n(false | cat) 2>/dev/null || true",
    "or true after an assignment": "set -e\nx=$(false | cat) || true",
    "or true in an assignment": "set -e\nx=$(false | cat || true)",
    "or true after a function": "set -e\nf() {\n  false | cat\n  false | cat\n}\nf || true",
    "or true after a script": "set -e\nbash last.sh || true\necho on",
    "script's status unused": "bash last.sh\nif false; then exit 1; fi",
    "count in an argument": 'set -e\necho "$(grep x /dev/null | wc -l)"',
    "count in a test": "if [ $(grep x /dev/null | wc -l) -gt 0 ]; then exit 1; fi",
    "count in a quoted test": 'set -e\n[ "$(grep x /dev/null | wc -l)" = 0 ] || exit 1',
    "count kept": "n=$(grep x /dev/null | wc -l)\n[ $n = 0 ]",
    "process substitution": "set -e\nwhile read -r x; do :; done < <(false | sort)\necho on",
    "nothing to loop over": "false | while read -r line; do :; done\necho on",
    "PIPESTATUS": 'set -e\nfalse | cat\n[ "${PIPESTATUS[0]}" = 1 ]',
    "reader fails too": "if false | grep -q x; then exit 1; fi",
    "turned off": "set +o pipefail\nfalse | tee log",
    "own pipefail, handled": "set -o pipefail\nif false | tee log; then exit 1; fi",
    "last argument": "f() { :; }\nf a b\n[ $_ = b ] && echo c d >/dev/null && [ $_ = d ]",
    "match kept": "[[ ab =~ (b) ]]\nfalse | cat\n[ ${BASH_REMATCH[1]} = b ]",
    "return trap": "g() { :; }\nf() { trap 'touch a' RETURN; g; [ ! -e a ]; }\nf && [ -e a ]",
    "exit trap runs once": "bash -c 'trap \"echo x >>n\" EXIT; (:|:)'\n[ $(wc -l <n) = 1 ]",
    "process id handed on": "bash -c 'sh -c \"echo \\$\\$\"' >id &\nwait\n[ $(cat id) = $! ]",
    "configure script": "bash -c 'set -o posix; if (echo a; false) | grep a; then :; fi; true'",
}
CASES = {
    **{name: (text, "red") for name, text in _RED.items()},
    **{name: (text, "green") for name, text in _GREEN.items()},
}

# What each writer does by itself: `fine` and `fails` never meet a closed pipe.
_WRITERS = {
    "echo nan": "fine",
    "printf 'a\\nb\\n'": "fine",
    "false": "fails",
    "sh -c 'echo nan; exit 3'": "fails",
    "(echo a; exit 2)": "fails",
    "cat absent": "fails",
    "seq 200000": "dies of SIGPIPE",
    "cat big": "dies of SIGPIPE",
    "{ echo nan; cat big; }": "dies of SIGPIPE",
    "python -c '[print(\"nan\") for _ in range(99999)]'": "fails on a closed pipe",
    "sh -c 'trap \"\" PIPE; cat big'": "fails on a closed pipe",
}
_READERS = {
    **dict.fromkeys(("tee log", "tail -1", "cat", "sort | wc -l", "grep -c ''"), False),
    **dict.fromkeys(("head -1", "grep -q nan", "sed 1q", "tee log | head -1", "read -r _"), True),
}
# Whether each is red when what is in it fails; None where it is the other way round.
_CONTEXTS = {
    "{}": True,
    "set -e\n{}\necho on": True,
    "if {}; then echo ok; else exit 1; fi": True,
    "if ! {}; then\n  exit 1\nfi": True,
    "{} || exit 4\necho on": True,
    "{} && echo ok": True,
    "{}\nstatus=$?\necho on\nexit $status": True,
    "{} &\nwait $!": True,
    "until {}; do exit 1; done": True,
    "if {}; then exit 1; fi": None,
    "! {}": None,
    "{} && exit 1\necho on": None,
    "while {}; do exit 1; done": None,
    "{}\n[ $? != 0 ]": None,
    "{}\necho on": False,
    "set -e\n{} || true\necho on": False,
}
# Each is what comes before, and the command that has the pipe's status.
_DEPTHS = (
    ("", "{}"),
    ("", "{}"),
    ("", "( {} )"),
    ("", "{{ {}; }}"),
    ("", "out=$( {} )"),
    ("check() {{\n  {}\n}}\n", "check"),
    ("cat >inner.sh <<'END'\n{}\nEND\n", "bash inner.sh"),
    ("cat >inner.sh <<'END'\n{}\nEND\n", "bash -c 'bash inner.sh'"),
    ("cat >inner.sh <<'END'\n{}\nEND\n", ". ./inner.sh"),
)


@dataclass(frozen=True)
class Generated:
    text: str
    # Whether a stage really fails, and the script would be red if it saw that.
    must_be_red: bool
    # Whether there is nothing to add to plain bash's result.
    must_match_bash: bool


def generated(seed, count):
    choose = random.Random(seed).choice
    for _ in range(count):
        writer, reader = choose(list(_WRITERS)), choose(list(_READERS))
        context, (before, command) = choose(list(_CONTEXTS)), choose(_DEPTHS)
        pipe = f"{writer} | {reader}"
        text = BIG + before.format(pipe) + context.format(command.format(pipe))
        fails = _WRITERS[writer] == "fails" and not _READERS[reader]
        is_unclear = _WRITERS[writer].startswith("fails") and _READERS[reader]
        is_unused = _CONTEXTS[context] is False
        yield Generated(
            text,
            must_be_red=fails and _CONTEXTS[context] is True,
            must_match_bash=is_unused or not (fails or is_unclear),
        )

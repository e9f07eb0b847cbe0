"""Following a script's commands, into the functions and scripts that it calls."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from matrixkit.check.builtins import assigned, builtin, declare, local_names, with_options
from matrixkit.check.flow import Flow
from matrixkit.check.programs import (
    SHELLS,
    Role,
    ignores_arguments,
    only_prints,
    program_name,
    python_script,
    role_of,
    unwrapped,
)
from matrixkit.check.simulation import FAILURE, Launch, Loss, Simulation
from matrixkit.check.source_reader import SourceReader
from matrixkit.check.state import UNKNOWN, Context, Process, State, Text, distinct, number
from matrixkit.check.words import Words
from matrixkit.model.syntax import Site, Source, Stage, parse

_MAX_DEPTH = 12
_NOT_A_PROGRAM = 126
_FILE_COMMANDS = ("test", "wget", "curl", "tee", "mv", "ln", "mkdir", "touch")
_UNPACKERS = ("git", "tar", "unzip", "rsync", "cp")


class Shell(Flow):
    def __init__(
        self, reader: SourceReader, simulation: Simulation, *, pipefail: bool, setup_text: str
    ) -> None:
        """The words of `setup_text` may name files that exist before the script starts."""
        super().__init__(reader.files, simulation)
        self._reader = reader
        self._pipefail = pipefail
        self._setup_text = setup_text

    def start(self, state: State, context: Context) -> list[State]:
        """Follow a new shell from its first line to its exit."""
        ends = self._enter(context.source, state.with_status(0), context)
        # Read once, as the trap may remove itself.
        trap = context.process.on_exit
        if trap is None:
            return ends
        # A trap changes the status only by calling exit.
        return [
            last if last.jump == "exit" else end
            for end in ends
            for last in self._enter(trap, replace(end, jump=None, errexit=False), context)
        ]

    def _enter(self, source: Source, state: State, context: Context) -> list[State]:
        if source not in self.simulation.sources:
            self.simulation.sources.append(source)
        if source.root.has_error or context.depth > _MAX_DEPTH:
            return self._unfollowed(source.at(source.root), ["bash"], state, context)
        if source.path:
            state = state.with_variables({"BASH_SOURCE": f"{state.workspace}/{source.path}"})
        inner = replace(context, source=source, depth=context.depth + 1)
        return self.block(source.root.children, [state], inner)

    def _unfollowed(
        self, site: Site, words: list[str], state: State, context: Context
    ) -> list[State]:
        self.simulation.has_blind_spot = context.process.reads_args = True
        return self._launch(site, words, Role.PROGRAM, state, context)

    def simple(self, stage: Stage, state: State, context: Context) -> list[State]:
        node, site = stage.node, context.source.at(stage.node)
        substituted = self.substitutions(node, state, context)
        if node.type in ("variable_assignment", "variable_assignments"):
            values = assigned(node, state, context, self.files)
            return [each.with_variables(values) for each in substituted]
        self.simulation.note_loss(substituted, Loss.SUBSTITUTION, site)
        states = distinct(each.with_status(state.status) for each in substituted)
        if node.type != "command":
            return [declare(node, each, context, self.files).with_status(0) for each in states]
        name = node.child_by_field_name("name")
        nodes = [*(name.children if name else ()), *node.children_by_field_name("argument")]
        words = Words(state, context, self.files).fields([*nodes, *stage.more_words])
        variables = assigned(node, state, context, self.files)
        return [
            end for each in states for end in self._command(site, words, variables, each, context)
        ]

    def _command(
        self, site: Site, words: list[str], given: dict[str, Text], state: State, context: Context
    ) -> list[State]:
        if not words or words == ["exec"]:
            return [state.with_status(0)]
        if words[0] == "exec":
            ends = self._command(site, words[1:], given, state, context)
            return [replace(end, jump="exit") for end in ends]
        if words[0] not in context.process.functions:
            words, more = unwrapped(words)
            given = {**given, **more}
        name, *rest = words
        if name in _FILE_COMMANDS:
            self.simulation.note_files(rest)
        if name in context.process.functions:
            return self._call(name, rest, state.with_variables(given), context)
        if (changed := builtin(words, state, context, self.files)) is not None:
            return changed
        if name in ("source", ".") and rest:
            return self._source(site, rest, state, context)
        if name == "eval":
            if UNKNOWN in " ".join(rest):
                return self._launch(site, words, Role.OTHER, state, context)
            return self._enter(parse(" ".join(rest), None, site), state, context)
        if name == "trap":
            return [self._trap(site, rest, state, context)]
        if name == "wait":
            return self._wait(rest, state)
        return self._program(site, words, given, state, context)

    def _call(self, name: str, args: list[str], state: State, context: Context) -> list[State]:
        source, definition = context.process.functions[name]
        if context.depth > _MAX_DEPTH:
            return state.either_status()
        inner = replace(context, source=source, own_args=False, depth=context.depth + 1)
        body = definition.children_by_field_name("body")
        ends = self.block(body, [replace(state, args=tuple(args))], inner)
        outer = {name: state.variable(name, UNKNOWN) for name in local_names(definition)}
        return [replace(_returned(end), args=state.args).with_variables(outer) for end in ends]

    def _source(self, site: Site, words: list[str], state: State, context: Context) -> list[State]:
        path = state.in_project(words[0])
        if path is None or (text := self._reader.read(path)) is None:
            if re.search(r"activate|conda|profile|bashrc|env|vars", words[0]):
                return [state.with_status(0)]
            # A bare name is looked for on PATH too.
            if "/" in words[0]:
                self._note_absence(site, words[0], state)
            # It may set any option, so assume the best.
            strict = replace(state, errexit=True, pipefail=True)
            return self._unfollowed(site, ["source", *words], strict, context)
        if words[1:]:
            context = replace(context, own_args=False)
        start = replace(state, args=tuple(words[1:]) or state.args)
        own = {"BASH_SOURCE": state.variable("BASH_SOURCE", UNKNOWN)}
        ends = self._enter(parse(text, path), start.with_status(0), context)
        return [replace(_returned(end), args=state.args).with_variables(own) for end in ends]

    def _trap(self, site: Site, words: list[str], state: State, context: Context) -> State:
        action, *signals = words[words[:1] == ["--"] :] or [""]
        if {"EXIT", "0"} & set(signals):
            known = action.replace(UNKNOWN, "$unknown")
            context.process.on_exit = None if action == "-" else parse(known, None, site)
        # Such a trap is there to do what `set -e` does.
        handles_errors = "ERR" in signals and action != "-"
        return replace(state, status=0, errexit=state.errexit or handles_errors)

    def _wait(self, words: list[str], state: State) -> list[State]:
        if words:
            status = number(words[-1].removeprefix("job:"))
            return state.either_status() if status is None else [state.with_status(status)]
        if state.has_failed and self.simulation.loss and self.simulation.loss[0] is Loss.BACKGROUND:
            self.simulation.loss = (Loss.BARE_WAIT, self.simulation.loss[1])
        return [state.with_status(0)]

    def _program(
        self, site: Site, words: list[str], given: dict[str, Text], state: State, context: Context
    ) -> list[State]:
        line = words
        if "/" in words[0] and (path := state.in_project(words[0])):
            if path in self.files.folders:
                return [state.with_status(_NOT_A_PROGRAM)]
            line = [*self._reader.interpreter(path), *words]
        if program_name(line[0]) in SHELLS and (len(line) < 2 or line[1] != "--version"):
            return self._script(site, line, given, state, context)
        role = role_of(words)
        at = python_script(words)
        if at and role is Role.PROGRAM:
            self._note_absence(site, words[at], state)
            path = state.in_project(words[at])
            if path and (text := self._reader.read(path)) is not None:
                if words[at + 1 :] and ignores_arguments(text):
                    self.simulation.ignored_args[path] = tuple(words[at + 1 :])
                role = Role.UTILITY if only_prints(text) else role
        elif words[0].endswith(".sh") and "/" in words[0]:
            self._note_absence(site, words[0], state)
        if any(program_name(word) in SHELLS or word.endswith(".sh") for word in words):
            # As under xargs, find or srun.
            self.simulation.has_blind_spot |= role in (Role.RUNNER, Role.PROGRAM, Role.OTHER)
        self.simulation.has_blind_spot |= words[0].startswith(UNKNOWN) and role is Role.OTHER
        self.simulation.installs |= role is Role.INSTALL
        self.simulation.may_have_unpacked |= words[0] in _UNPACKERS
        is_printed = words[0] in ("which", "type") and not context.tested
        if role in (Role.UTILITY, Role.INSTALL) or is_printed:
            return [state.with_status(0)]
        if role is Role.PREDICATE:
            return state.either_status()
        return self._launch(site, words, role, state, context)

    def _script(
        self, site: Site, words: list[str], given: dict[str, Text], state: State, context: Context
    ) -> list[State]:
        exported = context.process.exported
        state.used_names.add("SHELLOPTS")
        inherits = "SHELLOPTS" in exported
        start = replace(
            state,
            variables={name: value for name, value in state.variables.items() if name in exported},
            errexit=state.errexit and inherits,
            pipefail=(self._pipefail and program_name(words[0]) == "bash")
            or (state.pipefail and inherits),
        )
        start, rest = with_options(start.with_variables(given), words[1:])
        options, rest = words[1 : len(words) - len(rest)], rest[rest[:1] == ["--"] :]
        letters = "".join(each for each in options if re.fullmatch(r"-[a-z]+", each))
        path = state.in_project(rest[0]) if rest else None
        if "c" in letters and rest:
            source, args = parse(rest[0].replace(UNKNOWN, "${unknown}"), None, site), rest[2:]
        elif "s" in letters:
            # The script comes on standard input, and the words are its arguments.
            return self._unfollowed(site, words, state, context)
        elif "n" not in letters and path and (text := self._reader.read(path)) is not None:
            source, args = parse(text, path), rest[1:]
        else:
            if rest:
                self._note_absence(site, rest[0], state)
            return self._unfollowed(site, words, state, context)
        process = Process(rest[0], {*exported, *given}, dict(context.process.functions))
        inner = replace(context, source=source, process=process, tested=False, own_args=True)
        ends = self.start(replace(start, args=tuple(args)), inner)
        if args and source.path and not process.reads_args:
            self.simulation.ignored_args[source.path] = tuple(args)
        return distinct(map(state.with_result_of, ends))

    def _launch(
        self, site: Site, words: Sequence[str], role: Role, state: State, context: Context
    ) -> list[State]:
        launch = Launch(site, tuple(words), role, context.retrying, context.items)
        self.simulation.launches.append(launch)
        if self.simulation.fails(launch):
            return [replace(state, status=FAILURE, has_failed=True)]
        is_probe = role is Role.OTHER and context.tested
        return state.either_status() if is_probe else [state.with_status(0)]

    def _note_absence(self, site: Site, word: str, state: State) -> None:
        path = state.in_project(word)
        earlier = [launch for launch in self.simulation.launches if launch.site != site]
        may_be_made = earlier or self.simulation.may_have_unpacked
        if path is None or may_be_made or self._reader.may_have(path):
            return
        missing = path
        while (parent := posixpath.dirname(missing)) and parent not in self.files.folders:
            missing = parent
        names = {posixpath.basename(missing), posixpath.basename(path)}
        is_made_in_setup = any(name in self._setup_text for name in names)
        if not is_made_in_setup and not names & self.simulation.touched:
            self.simulation.absent[site] = path


def _returned(state: State) -> State:
    return replace(state, jump=None) if state.jump == "return" else state

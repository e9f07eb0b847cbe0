"""Following every path through a script's lists, pipes, branches and loops."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from fnmatch import fnmatchcase

from tree_sitter import Node

from matrixkit.check.simulation import Loss, Simulation
from matrixkit.check.state import UNKNOWN, Context, State, distinct, merged
from matrixkit.check.words import Words, calculate, holds, test_words
from matrixkit.model.syntax import (
    Pipeline,
    Stage,
    and_or_list,
    between,
    descendants,
    statements,
    text_of,
)
from matrixkit.source.listing import Listing

_MAX_ROUNDS = 12
# Two rounds show whether a later one hides an earlier one's failure.
_UNKNOWN_ITEMS = [f"{UNKNOWN}1", f"{UNKNOWN}2"]
_EXIT_GREEN = r"\bexit 0|&&\s*exit\b|\bcontinue [2-9]"
# `set -e` acts inside these, not on them.
_COMPOUND = ("if_statement", "for_statement", "c_style_for_statement", "while_statement")


class Flow(ABC):
    def __init__(self, files: Listing, simulation: Simulation) -> None:
        self.files = files
        self.simulation = simulation

    @abstractmethod
    def simple(self, stage: Stage, state: State, context: Context) -> list[State]: ...

    def block(self, children: list[Node], states: list[State], context: Context) -> list[State]:
        previous = None
        for node, in_background in statements(children):
            if previous:
                self._carry_on(previous, states, context)
            run = self._background if in_background else self._list
            states = distinct(
                end for s in states for end in ([s] if s.jump else run(node, s, context))
            )
            previous = node
        return states

    def _carry_on(self, node: Node, states: list[State], context: Context) -> None:
        despite_errexit = Loss.IN_CONDITION if context.tested else Loss.AND_LIST
        for state in states:
            how = despite_errexit if state.errexit else Loss.CARRIED_ON
            self.simulation.note_loss([state], how, context.source.at(node))

    def _background(self, node: Node, state: State, context: Context) -> list[State]:
        ends = [state.with_result_of(end) for end in self._list(node, state, context)]
        self.simulation.note_loss(ends, Loss.BACKGROUND, context.source.at(node))
        # The job's id carries its status, for `wait` to find.
        return [end.with_variables({"!": f"job:{end.status}"}).with_status(0) for end in ends]

    def _list(self, node: Node, state: State, context: Context) -> list[State]:
        states, pipelines = [state], and_or_list(node)
        for pipeline in pipelines:
            tested = pipeline.negated or pipeline is not pipelines[-1]
            inner = replace(context, tested=True) if tested else context
            if pipeline.joined_by == "||":
                self.simulation.note_loss(states, Loss.HANDLED, context.source.at(node))
            following = []
            for each in states:
                skips = pipeline.joined_by == ("&&" if each.status else "||")
                following += [each] if each.jump or skips else self._pipeline(pipeline, each, inner)
            states = distinct(following)
        return states

    def _pipeline(self, pipeline: Pipeline, state: State, context: Context) -> list[State]:
        self.simulation.budget.spend(1, context.source.path)
        if not pipeline.stages:
            return [state.with_status(0)]
        first = pipeline.stages[0].node
        if len(pipeline.stages) > 1:
            ends = self._pipe(pipeline.stages, state, context)
        else:
            ends = self._stage(pipeline.stages[0], state, context)
            is_group = first.children and first.children[0].type == "{"
            if not pipeline.negated and (is_group or first.type in (*_COMPOUND, "case_statement")):
                return ends
            ends = [end.with_variables({"PIPESTATUS": (str(end.status),)}) for end in ends]
        if pipeline.negated:
            self.simulation.note_loss(ends, Loss.HANDLED, context.source.at(first))
            return [end if end.jump else end.with_status(int(not end.status)) for end in ends]
        return [
            replace(end, jump="exit")
            if end.status and end.errexit and not context.tested and not end.jump
            else end
            for end in ends
        ]

    def _pipe(self, stages: list[Stage], state: State, context: Context) -> list[State]:
        paths: list[tuple[State, tuple[int, ...]]] = [(state, ())]
        for stage in stages:
            if paths[0][1] and not state.pipefail:
                site = context.source.at(stages[0].node)
                self.simulation.note_loss([each for each, _ in paths], Loss.PIPE, site)
            paths = [
                (end, (*statuses, end.status))
                for each, statuses in paths
                for end in distinct(map(state.with_result_of, self._stage(stage, each, context)))
            ]
        ends = []
        for end, statuses in paths:
            failures = [status for status in statuses if status and state.pipefail]
            known = end.with_variables({"PIPESTATUS": tuple(map(str, statuses))})
            ends.append(known.with_status(failures[-1] if failures else end.status))
        return ends

    def _stage(self, stage: Stage, state: State, context: Context) -> list[State]:
        self.simulation.budget.spend(1, context.source.path)
        node, words = stage.node, Words(state, context, self.files)
        self.simulation.note_files(map(words.text, stage.targets))
        if node.children and node.children[0].type == "((":
            result, state = calculate(node.named_children, state, words.text)
            return state.with_truth(None if result is None else bool(result))
        match node.type:
            case "compound_statement" | "do_group":
                return self.block(node.children, [state], context)
            case "subshell":
                ends = self.block(node.children, [state], context)
                return [state.with_result_of(end) for end in ends]
            case "function_definition":
                name = text_of(node.child_by_field_name("name"))
                context.process.functions[name] = (context.source, node)
                return [state.with_status(0)]
            case "if_statement":
                return self._if(node, state, context)
            case "case_statement":
                return self._case(node, state, context)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return self._loop(node, state, context)
            case "test_command":
                operands = [words.text(each) for each in test_words(node)]
                self.simulation.note_files(operands)
                truth = holds(operands, state, self.files)
                ends = self.substitutions(node, state, context)
                return [each for end in ends for each in end.with_truth(truth)]
        return self.simple(stage, state, context)

    def substitutions(self, node: Node, state: State, context: Context) -> list[State]:
        """Run each `$(...)` among a command's words. The last one's status is left behind."""
        states = [state.with_status(0)]
        errexit = state.errexit and context.process.inherits_errexit
        for inner in descendants(node, "command_substitution", "process_substitution", enter=False):
            starts = [replace(each, errexit=errexit, status=state.status) for each in states]
            ends = self.block(inner.children, starts, context)
            states = distinct(map(state.with_result_of, ends))
        return states

    def _if(self, node: Node, state: State, context: Context) -> list[State]:
        ends: list[State] = []
        waiting = [state]
        for clause in (node, *(c for c in node.children if c.type.endswith("_clause"))):
            if clause.type == "else_clause":
                return ends + self.block(clause.children, waiting, context)
            tested = self._condition(between(clause, None, "then"), waiting, context)
            body = between(clause, "then", "elif_clause", "else_clause")
            ends += self.block(body, [s for s in tested if s.jump or not s.status], context)
            waiting = [s for s in tested if s.status and not s.jump]
        return ends + [each.with_status(0) for each in waiting]

    def _condition(self, nodes: list[Node], states: list[State], context: Context) -> list[State]:
        ends = self.block(nodes, states, replace(context, tested=True))
        if nodes:
            self.simulation.note_loss(ends, Loss.HANDLED, context.source.at(nodes[0]))
        return ends

    def _case(self, node: Node, state: State, context: Context) -> list[State]:
        words = Words(state, context, self.files)
        subject = words.text(node.child_by_field_name("value"))
        ends: list[State] = []
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = [words.text(each) for each in item.children_by_field_name("value")]
            unsure = any(UNKNOWN in text or "(" in text for text in (subject, *patterns))
            if unsure or any(fnmatchcase(subject, pattern) for pattern in patterns):
                ends += self.block(between(item, ")"), [state.with_status(0)], context)
                if "*" in patterns or not (unsure or item.child_by_field_name("fallthrough")):
                    return ends
        return [*ends, state.with_status(0)]

    def _loop(self, node: Node, state: State, context: Context) -> list[State]:
        body = node.children_by_field_name("body")
        commands = [text_of(name) for name in descendants(node, "command_name")]
        if node.type == "while_statement" and commands[:1] == ["read"]:
            names = [text_of(w) for w in descendants(next(descendants(node, "command")), "word")]
            return self._for(names, _UNKNOWN_ITEMS, body, state, context)
        leaves = {"break", "return"} & set(commands) or re.search(_EXIT_GREEN, text_of(node))
        if node.type == "while_statement" or leaves:
            context = replace(context, retrying=True)
        if node.type != "for_statement":
            return self._while(node, body, state, context)
        if any(child.type == "in" for child in node.children):
            values = node.children_by_field_name("value")
            items = Words(state, context, self.files).fields(values)
        else:
            context.process.reads_args |= context.own_args
            items = list(state.args)
        if any(UNKNOWN in item for item in items):
            items = [item for item in items if UNKNOWN not in item] + _UNKNOWN_ITEMS
        names = [text_of(node.child_by_field_name("variable"))]
        return self._for(names, items, body, state, context)

    def _for(
        self, names: list[str], items: list[str], body: list[Node], state: State, context: Context
    ) -> list[State]:
        states = [state.with_status(0)]
        ends: list[State] = []
        for item in items:
            starts = [each.with_variables(dict.fromkeys(names, item)) for each in states]
            states = self._round(body, starts, ends, replace(context, items=(*context.items, item)))
        return ends + states

    def _round(
        self, body: list[Node], states: list[State], ends: list[State], context: Context
    ) -> list[State]:
        """Follow one round of a loop. Return the states that go on, and add the rest to `ends`."""
        if body:
            self._carry_on(body[0], states, context)
        again: list[State] = []
        for each in self.block(body, states, context):
            resumed = replace(each, jump=None) if each.jump in ("break", "continue") else each
            if each.jump in (None, "continue"):
                again.append(resumed)
            else:
                ends.append(resumed)
        return again

    def _while(self, node: Node, body: list[Node], state: State, context: Context) -> list[State]:
        def calculated(field: str, each: State) -> tuple[int | None, State]:
            nodes = [n for n in node.children_by_field_name(field) if n.is_named]
            return calculate(nodes, each, Words(each, context, self.files).text)

        states = [calculated("initializer", state.with_status(0))[1]]
        ends: list[State] = []
        for count in range(_MAX_ROUNDS + 2):
            entering = []
            for each in [merged(s, state) for s in states] if count >= _MAX_ROUNDS else states:
                if node.type == "while_statement":
                    tested = self._condition(between(node, None, "do_group"), [each], context)
                else:
                    result, each = calculated("condition", each)
                    tested = each.with_truth(None if result is None else bool(result))
                for end in tested:
                    if not end.jump and bool(end.status) == (node.children[0].type == "until"):
                        entering.append(end.with_status(0))
                    else:
                        ends.append(end if end.jump else end.with_status(each.status))
            again = self._round(body, distinct(entering), ends, context)
            following = distinct(calculated("update", each)[1] for each in again)
            if following == states:
                break
            states = following
        return distinct(ends)

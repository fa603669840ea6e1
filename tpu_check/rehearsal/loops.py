"""Cuts short the script's own loops, where they turn out to train."""

import ast
import builtins
import collections
import itertools
import linecache
import operator
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from functools import partial
from types import CodeType
from typing import Any

from tpu_check.rehearsal.report import Place
from tpu_check.rehearsal.stage import Stage

LOOP, PASS = "rehearsed_loops__", "rehearsed_pass__"  # Names in the rewritten code.
FEW = 10  # A loop of no more passes runs whole: it may be over folds or settings, each one needed.
SECONDS_TO_THE_END = 3
# Watching a pass costs more than most passes do. After this many passes of a loop, or this many
# runs of it, with no training, it goes at full speed until something trains.
IDLE, STRETCH = 100, 2000
Start = Callable[[Any], Iterable[Any]]  # Is given a loop's items, or None for a `while`.


class _Starts(list[Start]):
    """How each loop starts, by its number."""

    def __init__(self) -> None:
        self.unwatched: list[Start] = []

    def __reduce__(self) -> tuple[type, tuple[list[Start]]]:
        return list, (self.unwatched,)  # joblib sends a function's globals to its workers.


class Loops:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._starts = stage, _Starts()
        self._was_cut: set[int] = set()
        self._idle_runs: collections.Counter[int] = collections.Counter()
        self._stretches: dict[Iterator[Any], list[Any]] = {}  # The list under each iterator.
        stage.on_training = self._watch_again
        setattr(builtins, LOOP, self._starts)

    def run(self, source: str, file_name: str, place: Place, names: dict[str, Any]) -> None:
        names[LOOP] = self._starts
        exec(self.compile(source, file_name, place), names)

    def compile(self, source: str, file_name: str, place: Place) -> CodeType:
        """The script's code, with every line where it was."""
        self._stage.own_code[file_name] = place
        source = _with_short_device_loops(source, file_name, max(self._stage.steps, 1))
        # AutoGraph reads a function's source from here, and so never meets the other changes.
        linecache.cache[file_name] = len(source), None, source.splitlines(True), file_name
        tree = _Rewriter(self._add).visit(ast.parse(source, file_name))
        return compile(ast.fix_missing_locations(tree), file_name, "exec", dont_inherit=True)

    def _add(self, is_while: bool) -> int:
        self._starts.unwatched.append(itertools.repeat if is_while else iter)
        self._starts.append(partial(self._start, len(self._starts)))
        return len(self._starts) - 1

    def _start(self, number: int, items: Any) -> Iterable[Any]:
        unwatched = self._starts.unwatched[number]
        self._idle_runs[number] += 1
        if self._idle_runs[number] > IDLE:
            self._starts[number] = unwatched
        if self._stage.is_busy or threading.current_thread() is not threading.main_thread():
            return unwatched(items)
        remaining = itertools.chain(unwatched(items))  # Once it has ended, it stays so.
        return itertools.chain.from_iterable(self._passes(number, items, remaining))

    def _watch_again(self) -> None:
        while self._idle_runs:
            number, _ = self._idle_runs.popitem()
            self._starts[number] = partial(self._start, number)
        for turns, stretch in self._stretches.copy().items():
            del stretch[len(stretch) - operator.length_hint(turns) :]

    def _until_training(self, remaining: Iterator[Any]) -> Generator[Iterable[Any], None, int]:
        """Hand out items with no Python code between them, and return how many."""
        turns = iter(stretch := [remaining] * STRETCH)
        self._stretches[turns] = stretch
        try:
            yield map(next, turns)
        finally:
            del self._stretches[turns]
        return len(stretch)

    def _passes(self, number: int, items: Any, remaining: Iterator[Any]) -> Iterator[Iterable[Any]]:
        """The loop's items, in groups."""
        stage, is_while, trained, done = self._stage, items is None, 0, 0
        for item in remaining:
            steps, rounds, fits = stage.steps_run, stage.rounds_run, stage.fit_calls.copy()
            done += 1
            yield [item]
            is_idle = not trained and (stage.steps_run, stage.rounds_run) == (steps, rounds)
            if is_idle and done >= IDLE:
                done += yield from self._until_training(remaining)
            is_outer = stage.rounds_run > rounds  # The pass held a whole fit, or a whole loop.
            if not is_outer and stage.steps_run == steps:
                continue
            trained += 1
            length = _length(items)
            if trained >= (1 if is_outer else stage.steps) and (length is None or length > FEW):
                is_again = number in self._was_cut
                skipped, last = (0, []) if is_while else _skip(items, remaining, done, is_again)
                if length is None and not is_while and last and done + skipped < FEW:
                    yield last
                    break
                if not is_again:
                    stage.say(f"{stage.here()}: this loop is cut short after {done} pass(es).")
                self._was_cut.add(number)
                for place, calls in (stage.fit_calls - fits).items():
                    stage.fit_calls[place] += calls * skipped
                    if not last:
                        stage.note(f"{place}: the estimate is for one pass of the loop around it.")
                yield last[-1:]
                break
        if trained:
            stage.count_round()


def _length(items: Any) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A dataset or a progress bar that does not know.
        return None


def _skip(items: Any, remaining: Iterator[Any], done: int, is_again: bool) -> tuple[int, list[Any]]:
    """How many items come before the last, and the last few, if the end is within reach."""
    if isinstance(items, Sequence):
        return max(len(items) - done - 1, 0), [items[-1]] if len(items) > done else []
    deadline = time.monotonic() + SECONDS_TO_THE_END / (10 if is_again else 1)
    last: collections.deque[Any] = collections.deque(maxlen=FEW)
    count = 0
    for item in remaining:
        last.append(item)
        count += 1
        if count > FEW and time.monotonic() > deadline:
            return 0, []
    return max(count - 1, 0), list(last)


def _calls(node: ast.AST) -> Iterator[str]:
    return (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))


def _might_train(loop: ast.AST, besides: ast.AST | None = None) -> bool:
    """`besides` is a part of it that runs once, before the first pass."""
    before = set(ast.walk(besides)) if besides else set()
    return any(isinstance(each, ast.Call) and each not in before for each in ast.walk(loop))


def _with_short_device_loops(source: str, file_name: str, steps: int) -> str:
    """A `tf.range` loop around `strategy.run` is compiled, so it is cut in the text itself."""
    lines = source.encode().splitlines(keepends=True)
    for node in ast.walk(ast.parse(source, file_name)):
        is_compiled = isinstance(node, ast.For) and ast.unparse(node.iter).startswith("tf.range(")
        if is_compiled and any(name.endswith(".run") for name in _calls(node)):
            row, column = node.iter.end_lineno - 1, node.iter.end_col_offset  # type: ignore
            lines[row] = lines[row][:column] + b"[:%d]" % steps + lines[row][column:]
    return b"".join(lines).decode()


class _Rewriter(ast.NodeTransformer):
    """Has `Loops` start each loop that calls something, and so might train."""

    def __init__(self, add_loop: Callable[[bool], int]) -> None:
        self._add_loop = add_loop

    def _through(self, items: ast.expr, is_while: bool = False) -> ast.expr:
        number = ast.Constant(self._add_loop(is_while))
        return ast.Call(ast.Subscript(ast.Name(LOOP, ast.Load()), number, ast.Load()), [items], [])

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        # A generator's loop ends when its reader stops, and Numba compiles a function's bytecode.
        yields = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in _own_nodes(node))
        is_jitted = any("jit" in ast.unparse(each) for each in node.decorator_list)
        return node if yields or is_jitted else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        if _might_train(node, besides=node.iter):
            node.iter = ast.copy_location(self._through(node.iter), node.iter)
        return self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp | ast.DictComp) -> ast.AST:
        might_train = _might_train(node, besides=node.generators[0].iter)
        for each in node.generators:
            if might_train and not each.is_async:
                each.iter = ast.copy_location(self._through(each.iter), each.iter)
        return self.generic_visit(node)

    visit_DictComp = visit_ListComp

    def visit_While(self, node: ast.While) -> ast.AST:
        might_train = _might_train(node)
        self.generic_visit(node)
        if node.orelse or not might_train:
            return node
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        passes = self._through(ast.Constant(None), is_while=True)
        loop = ast.For(ast.Name(PASS, ast.Store()), passes, [leave, *node.body], [])
        return ast.copy_location(loop, node)


def _own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """Those of a function's body, without the functions inside it."""
    for child in ast.iter_child_nodes(function):
        if not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child
            yield from _own_nodes(child)

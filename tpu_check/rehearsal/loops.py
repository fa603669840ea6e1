"""Cuts short the script's own loops, where they turn out to train."""

import ast
import builtins
import collections
import itertools
import linecache
import math
import operator
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from functools import partial
from types import CodeType
from typing import Any

from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.finding import Place

# Names in the rewritten code.
LOOP, PASS, DEVICE_LOOP = "rehearsed_loops__", "rehearsed_pass__", "rehearsed_range__"
FEW = 10  # A loop of no more passes runs whole: it may be over folds or settings, each one needed.
SECONDS_IN_A_LOOP = 2  # For searching its later passes, and as long again for finding its end.
# Watching a pass costs more than most passes do. After this many passes of a loop, or this many
# runs of it, with no training, it goes at full speed until something trains.
IDLE, STRETCH = 100, 2000
Start = Callable[
    [Any], Iterable[Any]
]  # Is given a loop's items, or a `while`'s distance to its end.


class _Starts(list[Start]):
    """How each loop starts, by its number."""

    def __init__(self) -> None:
        self.unwatched: list[Start] = []

    def __reduce__(self) -> tuple[type, tuple[list[Start]]]:
        return list, (self.unwatched,)  # joblib sends a function's globals to its workers.


class Loops:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._starts = stage, _Starts()
        self._has_trained: set[int] = set()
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
        source = _with_short_device_loops(source, file_name)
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
        """The loop's items, in groups.

        Once it has trained a few times, its steps are only checked. When the time for that is up,
        it jumps to its last pass.
        """
        stage, is_while = self._stage, self._starts.unwatched[number] is itertools.repeat
        was_skimming, rounds, trained, done, deadline = (
            stage.is_skimming,
            stage.rounds_run,
            0,
            0,
            0.0,
        )
        seconds = SECONDS_IN_A_LOOP / (10 if number in self._has_trained else 1)
        try:
            for item in remaining:
                if not trained:
                    due, idle, gaps = dict(stage.due), done, [_gap(item)] if is_while else []
                counts = stage.steps_run, stage.rounds_run
                done += 1
                yield [item]
                if not trained and done >= IDLE and (stage.steps_run, stage.rounds_run) == counts:
                    done += yield from self._until_training(remaining)
                    idle, gaps = done - 1, []
                trained += (stage.steps_run, stage.rounds_run) != counts
                if not trained:
                    continue
                gaps += [_gap(item)] if is_while else []
                length = _length(items)
                is_outer = stage.rounds_run > rounds  # It holds a whole fit, or a whole loop.
                if trained < (1 if is_outer else stage.steps) or (length or math.inf) <= FEW:
                    continue
                deadline = deadline or time.monotonic() + seconds
                if time.monotonic() < deadline or (not is_outer and done - idle < FEW):
                    stage.is_skimming = was_skimming or done + 1 != length
                    continue
                stage.is_skimming = was_skimming
                skipped, last = (
                    (_passes_left(gaps), []) if is_while else _skip(items, remaining, done, seconds)
                )
                if done + skipped < FEW and last:
                    yield last
                    break
                self._count_skipped(due, skipped / (done - idle))
                yield last[-1:]
                break
        finally:  # The script may have left the loop.
            stage.is_skimming = was_skimming
            if trained:
                self._has_trained.add(number)
                stage.count_round()

    def _count_skipped(self, before: dict[tuple[Place, str], float], times: float) -> None:
        stage = self._stage
        for key, amount in list(stage.due.items()):
            if added := amount - before.get(key, 0):
                stage.due[key] += added * times
        if times:
            stage.note(
                f"{stage.here()}: this loop was cut short. The passes that it skipped were not "
                "searched. They are taken to be like the earlier ones, and to meet no `break`."
            )


def _gap(distance: Callable[[], Any] | None) -> int | None:
    """How far a `while` loop is from its end, if its condition compares whole numbers."""
    try:
        return operator.index(distance()) if distance else None
    except Exception:  # The script's own expressions, which need not be numbers.
        return None


def _passes_left(gaps: list[Any]) -> float:
    """A counter that is part of a step's results stands still while the steps are not run."""
    if None in gaps or gaps[-1] >= gaps[0]:
        return math.nan
    stride = (gaps[0] - gaps[-1]) / sum(itertools.starmap(operator.ne, itertools.pairwise(gaps)))
    return max(gaps[0] / stride - (len(gaps) - 1), 0)


def _length(items: Any) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A dataset or a progress bar that does not know.
        return None


def _skip(
    items: Any, remaining: Iterator[Any], done: int, seconds: float
) -> tuple[float, list[Any]]:
    """How many items come before the last, or NaN, and the last few if the end is within reach."""
    if isinstance(items, Sequence):
        return max(len(items) - done - 1, 0), [items[-1]] if len(items) > done else []
    deadline = time.monotonic() + seconds
    last: collections.deque[Any] = collections.deque(maxlen=FEW)
    count = 0
    for item in remaining:
        last.append(item)
        count += 1
        if count > FEW and time.monotonic() > deadline:
            return (_length(items) or math.nan) - done, []
    return max(count - 1, 0), list(last)


def _calls(node: ast.AST) -> Iterator[str]:
    return (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))


def _might_train(loop: ast.AST, besides: ast.AST | None = None) -> bool:
    """`besides` is a part of it that runs once, before the first pass."""
    before = set(ast.walk(besides)) if besides else set()
    return any(isinstance(each, ast.Call) and each not in before for each in ast.walk(loop))


def _is_device_loop(node: ast.AST) -> bool:
    is_compiled = isinstance(node, ast.For) and ast.unparse(node.iter).startswith("tf.range(")
    return is_compiled and any(name.endswith(".run") for name in _calls(node))


def _with_short_device_loops(source: str, file_name: str) -> str:
    """A `tf.range` loop around `strategy.run` is compiled, so it is cut in the text itself."""
    lines = source.encode().splitlines(keepends=True)
    for node in filter(_is_device_loop, ast.walk(ast.parse(source, file_name))):
        if not any(map(_is_device_loop, itertools.islice(ast.walk(node), 1, None))):
            passes: Any = node.iter  # type: ignore[attr-defined]
            for row, column, text in (
                (passes.end_lineno - 1, passes.end_col_offset, ")"),
                (passes.lineno - 1, passes.col_offset, f"{DEVICE_LOOP}("),
            ):
                lines[row] = lines[row][:column] + text.encode() + lines[row][column:]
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
        passes = self._through(_distance_in(node.test), is_while=True)
        loop = ast.For(ast.Name(PASS, ast.Store()), passes, [leave, *node.body], [])
        return ast.copy_location(loop, node)


def _distance_in(test: ast.expr) -> ast.expr:
    """For `a < b` and its like, a function that gives `b - a`, if that can have no side effect."""
    is_pure = set(_calls(test)) <= {"len", "int"} and ":=" not in ast.unparse(test)
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and is_pure:
        left, right = (f"({ast.unparse(each)})" for each in (test.left, *test.comparators))
        ahead, behind = f"{right} - {left}", f"{left} - {right}"
        ways = {ast.Lt: ahead, ast.LtE: f"{ahead} + 1", ast.Gt: behind, ast.GtE: f"{behind} + 1"}
        if distance := ways.get(type(test.ops[0])):
            return ast.parse(f"lambda: {distance}", mode="eval").body
    return ast.Constant(None)


def _own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """Those of a function's body, without the functions inside it."""
    for child in ast.iter_child_nodes(function):
        if not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child
            yield from _own_nodes(child)

"""Which of a script's own loops are cut, and that the others are left as Python runs them."""

import builtins
import itertools
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_check.rehearsal import loops
from tpu_check.rehearsal.report import Rehearsal
from tpu_check.rehearsal.stage import Stage
from tpu_check.rules.finding import Place

STEPS = Place("train.py", 1), "steps"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    file = tmp_path_factory.mktemp("loops") / "report.json"

    def run(source, steps=3, tick=0.001):
        """What was really run, and how many steps and fits the real run would have.

        Each look at the clock takes `tick` seconds, so a large one leaves no time to search.
        """
        stage, seen = Stage(Rehearsal("train.py", "v5e-8", 8, 1, steps), file, "/none"), []

        def step(item):
            stage.count_step()
            stage.due[STEPS] += 1
            seen.extend([] if stage.is_skimming else [item])

        def fit(item):
            stage.count_round()
            stage.due[STEPS] += 1
            seen.append(item)

        names = {"step": step, "fit": fit, "see": seen.append, "itertools": itertools}
        clock = SimpleNamespace(monotonic=itertools.count(0, tick).__next__)
        with mock.patch.object(loops, "time", clock):
            exec(loops.Loops(stage).compile(source, "<train>", Place("train.py")), names)
        assert not stage.is_skimming
        return seen, stage.due[STEPS]

    yield run
    delattr(builtins, loops.LOOP)


TICKS = st.sampled_from([0.001, 0.1, 10])


@given(st.integers(0, 60), st.integers(1, 9), TICKS)
def test_a_training_loop_runs_its_first_steps_and_its_last_and_counts_all(run, count, steps, tick):
    seen, due = run(f"for n in range({count}): step(n)", steps, tick)
    is_whole = count <= max(loops.FEW, steps + 1)
    assert seen == (list(range(count)) if is_whole else [*range(steps), count - 1])
    assert due == pytest.approx(count)


@given(st.integers(1, 30), st.integers(1, 30), TICKS, st.sampled_from(["step", "fit"]))
def test_what_was_skipped_is_counted(run, folds, epochs, tick, act):
    seen, due = run(f"for k in range({folds}):\n for e in range({epochs}): {act}((k, e))", 3, tick)
    assert (due, seen[-1]) == (pytest.approx(folds * epochs), (folds - 1, epochs - 1))


@given(st.integers(1, 2000), st.integers(1, 7), TICKS, st.sampled_from(["step", "fit"]))
def test_a_while_loop_that_counts_is_counted(run, passes, stride, tick, act):
    end = passes * stride
    for test in (f"n < {end}", f"n + {stride} <= {end} + {stride - 1}", f"{end} > n"):
        assert run(f"n = 0\nwhile {test}:\n {act}(n)\n n += {stride}", 3, tick)[1] == pytest.approx(
            passes
        )


@pytest.mark.parametrize("loop", ["while True:", "while 0.5 < 1:", "for n in itertools.count():"])
def test_a_loop_with_no_end_in_sight_has_no_count(run, loop):
    assert math.isnan(run(f"{loop} step(0)")[1])


def test_a_loop_that_leaves_by_itself_in_time_has_its_real_count(run):
    assert run("for n in itertools.count(1):\n step(n)\n if n == 500: break") == ([1, 2, 3], 500)


@given(st.integers(0, 5000), st.integers(11, 3000), TICKS)
def test_a_loop_that_trains_only_after_a_warm_up_is_cut_there(run, idle, more, tick):
    count = idle + more
    seen, due = run(f"for n in range({count}): step(n) if n >= {idle} else see(n)", 3, tick)
    assert (seen, due) == ([*range(idle + 3), count - 1], pytest.approx(more))


def test_a_loop_that_was_left_alone_is_watched_again_once_something_trains(run):
    source = "def each(act):\n for n in range(50): act(n)\nfor _ in range(200): each(abs)\n"
    assert run(source + "step(-1)\neach(step)")[0] == [-1, 0, 1, 2, 49]


@pytest.mark.parametrize(
    "source",
    [
        "for n in range(10**5): abs(n)",
        "for n in range(10**4): [abs(k) for k in range(10)].pop()\n",
        "n = 0\nwhile n < 10**5: n += abs(1)",
    ],
)
def test_a_long_loop_that_does_not_train_seldom_enters_our_code(run, source):
    entered = []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename == loops.__file__:
            entered.append(event)

    sys.setprofile(count)
    try:
        run(source)
    finally:
        sys.setprofile(None)
    assert 0 < len(entered) < 2000


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("for n in range(50): see(n)", list(range(50))),
        ("[step(n) for n in range(50)]", [0, 1, 2, 49]),
        ("n = 0\nwhile True:\n n += 1\n step(n)", [1, 2, 3]),
        ("n = 0\nwhile (n := n + 1) < 5:\n if n == 2: continue\n see(n)", [1, 3, 4]),
        ("for n in 1, 2:\n see(n)\nelse:\n see(0)", [1, 2, 0]),
        ("for n in itertools.count(): step(n)", [0, 1, 2]),
        ("def data():\n for n in range(50): yield n\nfor n in data(): step(n)", [0, 1, 2]),
        ("rest = iter(range(4))\nfor n in rest: break\nsee(list(rest))", [[1, 2, 3]]),
    ],
)
def test_other_loops(run, source, expected):
    assert run(source)[0] == expected

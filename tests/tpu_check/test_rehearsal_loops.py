"""Which of a script's own loops are cut, and that the others are left as Python runs them."""

import builtins
import itertools
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_check.rehearsal import loops
from tpu_check.rehearsal.report import Place, Rehearsal
from tpu_check.rehearsal.stage import Stage

FIT = Place("train.py", 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    file = tmp_path_factory.mktemp("loops") / "report.json"

    def run(source, steps=3):
        """What `step`, `fit` and `see` were given, and how many fits the real run would have."""
        stage, seen = Stage(Rehearsal("train.py", "v5e-8", 8, 1, steps), file, "/none"), []

        def step(item):
            stage.count_step()
            seen.append(item)

        def fit(item):
            stage.count_round()
            stage.fit_calls[FIT] += 1
            seen.append(item)

        names = {"step": step, "fit": fit, "see": seen.append, "itertools": itertools}
        exec(loops.Loops(stage).compile(source, "<train>", Place("train.py")), names)
        return seen, stage.fit_calls[FIT]

    yield run
    delattr(builtins, loops.LOOP)


@given(st.integers(0, 60), st.integers(1, 15), st.sampled_from(["range({})", "iter(range({}))"]))
def test_a_training_loop_takes_its_first_steps_and_its_last(run, count, steps, items):
    seen, _ = run(f"for n in {items.format(count)}: step(n)", steps)
    is_whole = count <= max(loops.FEW, steps + 1)
    assert seen == (list(range(count)) if is_whole else [*range(steps), count - 1])


@given(st.integers(1, 30), st.integers(1, 30))
def test_the_fits_that_were_skipped_are_counted(run, folds, epochs):
    seen, fits = run(f"for k in range({folds}):\n for e in iter(range({epochs})): fit((k, e))")
    assert (fits, seen[-1]) == (folds * epochs, (folds - 1, epochs - 1))


@given(
    st.integers(0, 5000), st.integers(11, 3000), st.sampled_from(["range({})", "iter(range({}))"])
)
def test_a_loop_that_trains_only_after_a_warm_up_is_cut_there(run, idle, more, items):
    count = idle + more
    seen, _ = run(f"for n in {items.format(count)}: step(n) if n >= {idle} else see(n)")
    assert seen == [*range(idle + 3), count - 1]
    seen, fits = run(f"for n in {items.format(count)}: fit(n) if n >= {idle} else see(n)")
    assert (seen, fits) == ([*range(idle + 1), count - 1], more)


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
        ("def data():\n for n in range(50): yield n\nfor n in data(): step(n)", [0, 1, 2, 49]),
        ("rest = iter(range(4))\nfor n in rest: break\nsee(list(rest))", [[1, 2, 3]]),
    ],
)
def test_other_loops(run, source, expected, monkeypatch):
    monkeypatch.setattr(
        loops, "time", SimpleNamespace(monotonic=itertools.count(0, 0.001).__next__)
    )
    assert run(source)[0] == expected

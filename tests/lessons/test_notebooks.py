"""Each lesson is executed once, under nbval, and its claims are checked in its results."""

import ast
import csv
import json
import re
import shutil
import sys
import threading
from datetime import UTC, datetime

import jax
import jupytext
import keras
import nbformat
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from conftest import ROOT, SOUND, cli, run, score_of

import nbhelpers
from nbhelpers.datasets import SAMPLES
from nbhelpers.parameters import RUNTIME
from nbhelpers.tools.lessons import all_lessons, declared_parameters, read_notebook, tagged
from scripts.cells import run_cells

LESSONS = all_lessons()
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
CONTRACT = {"device", "replicas", "data", "model", "steps", "test_examples", "test_loss"}
CONTRACT |= {"test_accuracy", "examples_per_second", "versions", "format_version"}
LEAST_ACCURACY = dict.fromkeys([0, 3, 4, 5, 6, 7, 11, 12, 13, 15], 0.95) | {8: 0.8, 9: 0.7, 14: 0.8}
WRITERS = ("save", "save_weights", "export", "to_csv", "write", "write_text", "start_processes")


def check_claims(number, r, folder):
    assert datetime.fromisoformat(r["finished_at"]) <= datetime.now(UTC)
    assert list(r["exercises"].values()) == [False] * (number > 0)  # No starter is an answer.
    if number in LEAST_ACCURACY:
        assert r.keys() >= CONTRACT
        assert r["test_accuracy"] >= LEAST_ACCURACY[number]
        assert r["steps"] == r["epochs"] * r["steps_per_epoch"]
        assert r["test_examples"] == {8: 1000, 9: 800, 14: 1000}.get(number, 2000)
        assert r["examples_per_second"] > 0
        losses = r["history"]["loss"]
        assert len(losses) == r["epochs"] and losses[-1] < losses[0]
    if number in (0, 3, 13):
        assert (r["estimated_step_seconds"], r["step_seconds"] > 0) == (None, True)
    if number in (3, 4, 5, 6, 7, 11, 12, 13, 15):
        assert r["validation_accuracy"] >= LEAST_ACCURACY[number]
        assert r["train_examples"] == 12_000 - 1024
    if number in (3, 4, 5, 7, 12, 13, 15):
        sample = nbhelpers.load_data("mnist")
        saved = keras.saving.load_model(folder / "model.keras", compile=False)
        exact = score_of(saved(sample.x_test / np.float32(255)), sample.y_test)
        assert (r["test_loss"], r["test_accuracy"]) == pytest.approx(exact, abs=1e-5)
    if number in (8, 14):
        assert r["estimated_step_seconds"] > 0 and r["step_seconds"] > 0
        assert r["estimated_for"] == ("v5e-8" if number == 14 else "v5e-1")
    if number in (3, 13):
        assert r["bfloat16_same_answers"] >= 0.99
    match number:
        case 0:
            assert (r["backend"], r["data"]) == ("jax", "mnist (bundled sample)")
        case 1:
            assert r["product_device"].endswith(f"CPU:{r['replicas'] - 1}")
            assert r["product_error"] < 1e-5
        case 2:
            assert (r["total"], r["gathered"]) == (2760, list(range(0, 240, 10)))
            assert r["all_reduced"] == [28] * 8
        case 3:
            assert list(r["padded_loss_ratios"].values()) == pytest.approx([2.5 / 3.5, 6 / 8, 1])
        case 4:
            assert max(r["replica_weight_gap"], r["share_weight_gap"]) < 1e-5
            assert r["clipped_step_ratios"]["shares"] > 4
            assert r["clipped_step_ratios"]["sum"] == pytest.approx(1, abs=1e-5)
            assert r["different_masks"] == {"mirrored": 1, "separate": 8}
            assert r["plain_mean_loss_ratio"] == pytest.approx(8, abs=1e-3)
            assert r["batch_norm_weight_gap"] > 1e-4
        case 5:
            assert max(r["loop_weight_gap"], r["replica_weight_gap"]) < 1e-5
            assert r["traces"] == {"Python numbers": 3, "tensors": 1, "many_steps": 1}
        case 6:
            assert [gap < 1e-4 for gap in r["prediction_gaps"].values()] == [True] * 4
            assert r["changed_by_raw_pixels"] > 0 and not r["fixed_batch_takes_one_image"]
            assert r["latency_ms"].keys() == r["litert_latency_ms"].keys()
        case 7:
            assert [0 < share < 100 for share in r["percent_waiting"].values()] == [True] * 2
            assert r["same_batches"] and r["cores_needed"] > 0
            assert [speed > 0 for speed in r["kept_examples_per_second"].values()] == [True] * 2
        case 8:
            assert 0 < r["bfloat16_largest_shift"] < 0.2
            assert r["bfloat16_changed_fraction"] < 0.02
            for figure in (r["activation_mib"], r["estimated_step_ms"]):
                assert 0.5 < figure["mixed_bfloat16"] / figure["float32"] < 0.9
            assert r["estimated_examples_per_second"] > 0
        case 9:
            small, large, square_root, _ = r["accuracies"].values()
            assert large < small and square_root > large + 0.04
        case 10:
            assert [r[name]["ok"] for name in ("mended", "too_big", "failed")] == [
                True,
                False,
                False,
            ]
            assert r["too_big"]["remedies"][0]["name"] == "a smaller batch"
            assert 0 < r["too_big"]["max_batch_size"] < r["too_big"]["batch_size"]
            for curve in r["estimated_microseconds"].values():
                first, *_, last = curve.values()
                assert first > 2 * last
            errors = [each for each in r["failed"]["findings"] if each["severity"] == "error"]
            assert len(errors) == (2 if r["backend"] == "jax" else 3)
            verdicts = [r[name]["verdict"] for name in ("tidy", "accumulated", "second_opinion")]
            assert verdicts == ["likely passes", "likely passes", SOUND]
            for name, is_padded in (("mended", True), ("tidy", False)):
                for tensor in r[name]["largest_tensors"]:
                    assert (tensor["padded_bytes"] > tensor["bytes"]) == is_padded
            dense, convolutional = r["bounds"].values()
            assert (dense["1024"], dense["2048"]) == ("memory", "compute")
            assert set(convolutional.values()) == {"memory"}
            assert max(map(abs, r["memory_errors"].values())) < 0.3
        case 11:
            assert r["resumed_weight_gap"] < 1e-5
            assert 0 < r["steps_after_kill"] < 300
            assert (r["one_replica_weight_gap"], r["fell_back_to"]) == (0, 100)
            assert r["epochs_after_restart"] == [3, 4]
        case 12:
            assert r["early_weight_gap"] < 1e-5
            assert r["test_accuracy"] == pytest.approx(r["one_process_accuracy"], abs=0.01)
            assert (r["resumed_at"] > 0, r["processes_left"]) == (True, 0)
            assert (r["read_by_both"], r["same_global_batch"]) == (0, True)
        case 13:
            assert (r["backend"], r["weight_copies"]) == ("jax", r["replicas"])
        case 14:
            fashion = nbhelpers.load_data("fashion_mnist")
            with open(folder / "predictions.csv", encoding="utf-8") as file:
                rows = list(csv.DictReader(file))
            assert [row["id"] for row in rows] == [f"test/{n}" for n in range(1000)]
            guesses = [fashion.class_names.index(row["label"]) for row in rows]
            assert np.mean(guesses == fashion.y_test) == r["test_accuracy"]
            exported = tf.saved_model.load(str(folder / "export" / "saved_model"))
            logits = exported.serve(fashion.x_test[:50].repeat(3, -1) / np.float32(255))
            assert np.argmax(logits, 1).tolist() == guesses[:50]
            assert r["preflight"]["verdict"] == SOUND
            assert r["preflight"]["backend"] == r["backend"]
        case 15:
            assert r["all_reduces"] == {"1": False, "8": True}
            assert max(r["replica_weight_gap"], r["loop_weight_gap"]) < 1e-5
            assert r["one_share_weight_gap"] > 1e-3
            assert list(r["compiles"].values()) == [1, 3]
            assert r["copy_gap"] == 0
        case 16:
            assert [gap < 1e-5 for gap in r["layout_weight_gaps"].values()] == [True] * 3
            assert (r["weights_moved"] > 1e-3, r["restored_gap"]) == (True, 0)
            assert r["test_loss"] < r["frequency_loss"] - 0.3
            assert r["refused"]["verdict"] == "fails"
            assert r["hand_budget_bytes"] == pytest.approx(r["sharded"]["argument_bytes"], rel=0.05)
            assert r["sharded"]["verdict"] == "likely passes"
            step, exchange = (
                [r["estimated_ms"][f"{way}: {part}"] for way in ("data parallel", "fully sharded")]
                for part in ("the whole step", "communication")
            )
            assert step[0] > step[1] and exchange[0] < exchange[1]
        case 17:
            assert r["test_loss"] < r["loss_before"] - 0.05
            assert r["reloaded_logit_gap"] < 1e-4 < r["pretrained_logit_gap"]
            assert len(r["generation_shapes"]) == 1 and r["merged_logit_gap"] < 1e-4
            assert (folder / "hugging_face/model.safetensors").exists()
            assert r["share_on_each_device"] < (0.3 if r["replicas"] == 8 else 1.01)
            ours, *_ = r["live_preflights"].values()
            assert ours["ok"] and r["live_preflights"]["2B, full, v5e-1"]["verdict"] == "fails"
            verdicts = {name: each["verdict"] for name, each in r["live_preflights"].items()}
            assert {name for name in verdicts if verdicts[name] != "likely passes"} == {
                *("2B, full, v5e-1", "7B, LoRA, v5e-1", "7B, full, v5e-8")
            }
        case 18:
            assert (r["early_weight_gap"] < 1e-5, r["checkpoint_writers"]) == (True, 2)
            assert (r["read_twice"], r["processes_left"]) == ([0, 0, 0], 0)
            assert 0 < r["resumed_at"] <= r["killed_at"] < r["steps"] == 3 * r["steps_per_epoch"]
            assert r["test_accuracy"] > 0.9
        case 19:
            # Only the causes of its speed-ups: a busy machine can reverse any two timings.
            many, few, *_ = r["compiles"].values()
            assert 0 < few < many / 2
            assert r["cache_hits"] == {"cold": 0, "warm": few}
            assert r["loss_gap"] < 1e-5
        case 20:
            by_hand, usual, highest = r["product_errors"].values()
            assert highest < 1e-5 < 1e-3 < usual == pytest.approx(by_hand, rel=1e-2)
            assert r["distinct_positions"] == {"highest": 41, "default": 6}
            *learned, stuck = r["accuracies"].values()
            assert max(learned) - 0.01 < min(learned) > 0.85 > 0.2 > stuck
            assert [moved > 0 for moved in r["weights_moved"].values()] == [True] * 3 + [False]
            assert r["first_nan"] == {"layer": "distances", "op": "sqrt", "is_a_landmark": True}
            assert r["mended_loss"] < 2 and r["attention_findings"] == ["attention"]
            assert list(r["first_sees_last"].values()) == [True, False]
            first, second = r["rehearsals"]
            found = {each["kind"]: each["message"] for each in first["findings"]}
            assert found.keys() == {"attention", "not_finite", "precision", "short_batch"}
            assert "only when products are rounded" in found["not_finite"]
            assert (second["findings"], second["finished"]) == ([], True)
        case 21:
            rivals = r["exact_match_before"], r["constant_exact_match"]
            assert r["exact_match"] >= max(rivals) + 0.15 and r["stopped_by_itself"] == 1
            assert r["test_loss"] < r["loss_before"] / 2 and r["checkpoint_share"] < 0.05
            assert r["merged_logit_gap"] < 1e-4
            exported = json.loads((folder / "hugging_face/tokenizer_config.json").read_text())
            assert exported["eos_token"] == "<|im_end|>" and "SmolLM" in exported["chat_template"]
            assert {each["verdict"] for each in r["gemma_preflights"].values()} == {"likely passes"}
        case 22:
            assert r["out_of_fold_score"] > r["baseline_score"] + 0.1
            ours, sample = (
                pd.read_csv(folder / name, dtype=str)
                for name in ("submission.csv", "competition/sample_submission.csv")
            )
            assert list(ours) == list(sample) and ours["id"].equals(sample["id"])
            assert set(ours["sentiment"]) == {"negative", "positive"}
            models = json.loads((folder / "models.json").read_text())["models"]
            assert len([*(folder / models).glob("[0-9].keras")]) == 3
        case _:
            pytest.fail(f"Lesson {number} has no claim to check.")


def nbval(notebook):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--nbval",
        "--nbval-current-env",
        "-q",
        notebook.name,
    ]
    return run(
        *command, cwd=notebook.parent, env={"NBHELPERS_CACHE_DIR": notebook.parent / "cache"}
    )


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    "lesson",
    [
        pytest.param(
            path, id=path.stem, marks=[pytest.mark.later_lesson] if path.name > "04" else []
        )
        for path in LESSONS
    ],
)
def test_lesson_matches_its_stored_output_and_its_claims(lesson, tmp_path):
    done = nbval(tmp_path / shutil.copy(lesson, tmp_path))
    assert done.returncode == 0, done.stdout[-6000:]
    folder = tmp_path / "outputs" / lesson.stem
    check_claims(int(lesson.name[:2]), results_in(folder), folder)


@pytest.mark.slow
@pytest.mark.parametrize("number", [6, 7, 8, 9, 10, 11, 14])
def test_lesson_holds_on_jax(number, tmp_path):
    done = cli("run", number, "-p", "backend", "jax", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    folder = tmp_path / LESSONS[number].stem
    assert results_in(folder)["backend"] == "jax"
    check_claims(number, results_in(folder), folder)


@pytest.mark.later_lesson
def test_an_export_runs_on_the_helpers_that_it_carries(tfds_folder, tmp_path):
    notebook = read_notebook(ROOT / "notebooks" / "colab" / "13_keras_on_jax.ipynb")
    notebook.cells.append(nbformat.v4.new_code_cell("assert 'nbhelpers-' in nbhelpers.__file__"))
    nbformat.write(notebook, tmp_path / "13.ipynb")
    done = cli("run", "13.ipynb", cwd=tmp_path, env={"TFDS_DATA_DIR": tfds_folder})
    assert done.returncode == 0, done.stdout + done.stderr
    results = results_in(tmp_path / "outputs" / "13")
    assert results["data"] == "mnist (TFDS sample)"
    check_claims(13, results, tmp_path / "outputs" / "13")


@pytest.mark.slow
def test_the_quickstart_program_stands_alone_on_one_screen():
    [program] = tagged(read_notebook(LESSONS[0]), "recipe")
    assert len(program.source.splitlines()) <= 35
    hidden = "import sys; sys.modules.update(nbhelpers=None, tensorflow=None)"
    variables = {"MNIST_FILE": SAMPLES / "mnist.npz", "JAX_PLATFORMS": "cpu"}
    done = run(sys.executable, "-c", f"{hidden}\n{program.source}", env=variables)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0.9


@pytest.mark.slow
def test_the_quickstart_program_trains_alike_on_one_device_and_eight(tmp_path):
    [program] = tagged(read_notebook(LESSONS[0]), "recipe")
    with_sgd = program.source.replace("Adam(3e-3)", "SGD(0.01)").replace("epochs=6", "epochs=1")
    for count in (1, 8):
        variables = {"MNIST_FILE": SAMPLES / "mnist.npz", "JAX_PLATFORMS": "cpu"}
        variables |= {"JAX_NUM_CPU_DEVICES": count, "PJRT_NPROC": 16}
        seeded = with_sgd.replace("as np\n", "as np\nkeras.utils.set_random_seed(0)\n")
        code = f"{seeded}\nnp.savez('{count}', model.history.history['loss'], *model.get_weights())"
        done = run(sys.executable, "-c", code, env=variables, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    on_one, on_eight = (list(np.load(tmp_path / f"{count}.npz").values()) for count in (1, 8))
    assert nbhelpers.largest_difference(on_one, on_eight) < 1e-5


@pytest.mark.slow
def test_nbval_fails_on_a_changed_value(tmp_path):
    text = LESSONS[1].read_text()
    assert text.count("Shape: (256, 256)") == 1
    (tmp_path / "changed.ipynb").write_text(text.replace("Shape: (256, 256)", "Shape: (256, 255)"))
    done = nbval(tmp_path / "changed.ipynb")
    assert (done.returncode, "1 failed" in done.stdout) == (1, True)


def is_collapsed(cell):
    return cell.metadata.get("jupyter", {}).get("source_hidden", False)


def test_the_quickstart_leads_with_its_program():
    code = [cell for cell in read_notebook(LESSONS[0]).cells if cell.cell_type == "code"]
    assert "recipe" in next(cell for cell in code if not is_collapsed(cell)).metadata.tags


def test_plumbing_is_at_most_a_tenth_of_the_code_that_a_reader_sees():
    plumbing = everything = 0
    for lesson in LESSONS:
        for cell in read_notebook(lesson).cells:
            if cell.cell_type == "code" and not is_collapsed(cell):
                lines = list(filter(str.strip, cell.source.splitlines()))
                is_opening = {"parameters", "setup"}.intersection(cell.metadata.get("tags", []))
                saving = [line for line in lines if "save_results" in line]
                assert all(line.endswith(")") for line in saving)  # So that each counts whole.
                plumbing += len(lines if is_opening else saving)
                everything += len(lines)
    print(f"{plumbing} of {everything} lines")
    assert plumbing <= everything / 10


@pytest.mark.later_lesson
def test_lesson_18s_script_spares_the_hosts_from_agreeing_on_a_seed(tmp_path):
    [script] = [c.source for c in read_notebook(LESSONS[18]).cells if "%%writefile" in c.source]
    (tmp_path / "train.py").write_text(script.partition("\n")[2])
    trial = """
import argparse, sys, train
from unittest import mock
with mock.patch("jax.distributed.initialize"), mock.patch("jax.pmap", side_effect=RuntimeError):
    train.distribute = lambda: sys.exit(0)
    train.main(argparse.Namespace(alone=0, seed=0))
"""
    done = run(sys.executable, "-c", trial, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.jax
def test_lesson_19s_prefetching_reads_several_batches_at_once():
    two_readers, one_is_reading = threading.Event(), threading.Lock()

    def read(index):
        if one_is_reading.acquire(blocking=False):
            if not two_readers.wait(60):
                two_readers.set()  # So that a failure waits only once.
                waited_alone.append(index)
            one_is_reading.release()
        else:
            two_readers.set()
        return np.array([1, 2]), 0

    waited_alone = []
    names = {"jax": jax, "keras": keras, "np": np, "read": read, "steps": 4, "batch_size": 1}
    code = "\n".join(c.source for c in read_notebook(LESSONS[19]).cells if c.cell_type == "code")
    for node in ast.parse(code).body:
        if getattr(node, "name", "") in ("padded", "padded_to_bucket", "Batches", "prefetched"):
            exec(ast.unparse(node), names)
    net = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1)])
    assert len(net.predict(names["prefetched"](), verbose=0)) == 4
    assert waited_alone == []


def test_every_twin_has_a_notebook():
    twins = sorted(path.stem for path in (ROOT / "notebooks" / "src").glob("*.py"))
    assert twins == [lesson.stem for lesson in LESSONS]


@each_lesson
def test_notebook_matches_its_twin(lesson):
    def cells(notebook):
        return [(c.cell_type, c.source, c.metadata.get("tags")) for c in notebook.cells]

    twin = jupytext.read(lesson.parent / "src" / f"{lesson.stem}.py")
    assert cells(read_notebook(lesson)) == cells(twin), "Run `make notebooks`."


@each_lesson
def test_lesson_follows_the_conventions(lesson):
    notebook = read_notebook(lesson)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert [tagged(notebook, "parameters"), tagged(notebook, "setup")] == [code[:1], code[1:2]]

    declared, set_up = declared_parameters(lesson), code[1].source
    assert set(RUNTIME) - {"backend"} <= set(declared)
    assert ("backend" in declared) != ("backend=" in set_up)
    assert re.search(rf'settings = nbhelpers.start\(\s*"{lesson.stem}",\s+globals\(\)', set_up)
    assert tagged(notebook, "bookkeeping") == notebook.cells[-1:] and is_collapsed(code[-1])
    assert not re.search("FusedAdam|fmt: skip", "".join(cell.source for cell in code))
    solutions = [cell for cell in notebook.cells if "<summary>Solution" in cell.source]
    assert tagged(notebook, "solution") == solutions
    assert all("nbval-ignore-output" in cell.metadata.tags for cell in tagged(notebook, "exercise"))
    run_here = [cell for cell in code[2:] if not cell.source.startswith("%%writefile")]
    # Running the set-up cell again reads the parameters again, so no later cell may rebind one.
    for node in ast.walk(ast.parse("\n".join(cell.source for cell in run_here))):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assert node.id not in declared
        if isinstance(node, ast.Assert):
            assert node.msg and not re.search("seconds|speed", ast.unparse(node.test))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in WRITERS:
            assert "settings.folder" not in ast.unparse(node), "Write in settings.draft."
        if isinstance(node, ast.If | ast.IfExp):
            assert "backend" not in ast.unparse(node.test)

    for output in (output for cell in code for output in cell.outputs):
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert output.get("name") != "stderr", text
        assert "not checked" not in text.lower()
        assert not re.search(r"(?m): +(True|False)$", text), "Make that claim an assertion."
        assert not re.search("we (skip|make no claim)|We check it only", text)
        assert not re.search(r"WARNING|[\r\x08\x1b]|(?<!\w)/(tmp|home|root|work|usr)/", text)
    sources = "".join(cell.source for cell in notebook.cells)
    for link in re.findall(r"\]\((\w+\.ipynb|\.\./[\w/-]+\.md)", sources):
        assert (lesson.parent / link).exists()

    prose = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    for alt, picture in re.findall(r"!\[(.*?)\]\((.*?)\)", prose):
        assert len(alt.split()) > 10 and (lesson.parent / picture).is_file()


@pytest.mark.parametrize("number", [3, 6, 7, 11, 13, 15])
def test_a_model_that_a_lesson_writes_out_is_the_one_that_the_helper_builds(number):
    def layers_of(net):
        configs = [layer.get_config() | {"name": type(layer)} for layer in net.layers]
        return net.input_shape, configs

    name = "mlp" if number == 15 else "small_cnn"
    names = run_cells(number, "model", keras=keras, layers=keras.layers)
    assert layers_of(names[name]()) == layers_of(nbhelpers.build_model(name))

"""A rehearsed script finds its files as it left them, and the command refuses bad input."""

import json
import os
import sys

import nbformat
import pytest
from conftest import BACKEND, cli, run
from harms import state_of

import tpu_check
from nbhelpers.tools.cli import main


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Rehearses some text from the folder `project`, and checks that nothing there changed."""
    for name in ("project/data/cats", "project/.hidden", "elsewhere/deep"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "old.txt").write_text("old")
    (tmp_path / "project" / "large.bin").write_bytes(bytes(2**23 + 1))
    (tmp_path / "project" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "project" / "latest").symlink_to("data/cats")
    (tmp_path / "elsewhere" / "best.txt").symlink_to("deep/old.txt")
    (tmp_path / "elsewhere" / "dangling").symlink_to("deep/made.txt")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("ELSEWHERE", str(tmp_path / "elsewhere"))

    def rehearse(text, name="train.py", **options):
        (tmp_path / "project" / name).write_bytes(text if type(text) is bytes else text.encode())
        before = state_of(tmp_path)
        report = tpu_check.rehearse(name, **options)
        assert state_of(tmp_path) == before
        return report

    return rehearse


def assert_clean(report):
    assert report.finished and not report.findings, report


WRITES = """
import bz2, glob, gzip, io, os, pickle, shutil, sqlite3, subprocess, sys, tempfile, zipfile
from pathlib import Path

elsewhere = Path(os.environ["ELSEWHERE"])
for folder in ("data/cats", ".hidden", "linked/deep", "../elsewhere/deep", elsewhere / "deep",
               Path(__file__).resolve().parent / "data/cats", Path(".hidden").resolve()):
    old, new = Path(folder, "old.txt"), Path(folder, "new/file.txt")
    with open(old, "a") as file:
        file.write("+")
    assert old.read_text() == "old+"
    new.parent.mkdir()
    new.write_text("new")
    assert sorted(os.listdir(folder)) == ["new", "old.txt"]
    assert len(glob.glob(f"{folder}/**/*.txt", recursive=True)) == 2
    new.replace(old)
    assert old.read_text() == "new" and not new.exists()
    with gzip.open(old, "wb") as file:
        file.write(b"zipped")
    os.remove(old)
    assert not old.exists()
    sqlite3.connect(old).execute("create table t (a)").connection.close()
    shutil.rmtree(folder)
    assert not os.path.exists(folder)
    os.makedirs(folder)
    old.write_text("old")
with open("large.bin", "r+b") as file:
    file.write(b"x")
assert os.path.getsize("large.bin") == 2**23 + 1
assert sum("old.txt" in files for _, _, files in os.walk(".")) >= 2
subprocess.run("echo changed > train.py; rm data/cats/old.txt; touch made", shell=True, check=True)
assert os.path.exists("made")
os.chdir(elsewhere)
subprocess.run(["touch", "made"], check=True)
with tempfile.NamedTemporaryFile() as file:
    pickle.dump(open, file)
"""


def test_the_script_reads_back_what_it_wrote_and_no_real_file_changes(rehearse):
    assert_clean(rehearse(WRITES))


PRELUDE = """
import dbm, filecmp, glob, os, shelve, shutil, sqlite3, subprocess, tarfile, tempfile
from pathlib import Path

def attempt(function, *arguments):
    try:
        return function(*arguments)
    except OSError as error:
        return type(error).__name__
"""
# Each is run in turn with E relative and absolute, and prints the same in a rehearsal as outside.
CORRECT = {
    "shelve": """
with shelve.open(f"{E}/shelf") as shelf:
    shelf["a"] = shelf.get("a", 0) + 1
with shelve.open(f"{E}/shelf", "r") as shelf:
    print(dict(shelf))""",
    "SQLite by URI": """
for uri in (f"file:{E}/a%20b.db", Path(E, "a b.db").absolute().as_uri() + "?mode=rw"):
    with sqlite3.connect(uri, uri=True) as database:
        database.execute("create table if not exists t (a)").execute("insert into t values (1)")
print(sqlite3.connect(f"file:{E}/a%20b.db?mode=ro", uri=True).execute("select * from t").fetchall())
for uri in ("file::memory:", "file:kept?mode=memory"):
    sqlite3.connect(uri, uri=True).execute("create table t (a)")
print(sorted(os.listdir(E)), sorted(os.listdir()))""",
    "a large file is no link": """
for entry in sorted(os.scandir(), key=lambda entry: entry.name):
    kinds = entry.is_file(follow_symlinks=False), entry.is_dir(follow_symlinks=False)
    print(entry.path, entry.is_symlink(), kinds, entry.stat(follow_symlinks=False).st_mode >> 12)
for keeps_links in (False, True):
    copy = tempfile.mkdtemp() + "/copy"
    shutil.copytree(".", copy, symlinks=keeps_links, ignore=shutil.ignore_patterns("linked"))
    print(os.path.getsize(f"{copy}/large.bin"), os.path.islink(f"{copy}/large.bin"))""",
    "facts of a new folder": """
os.makedirs(new := f"{E}/new/inner", exist_ok=True)
print(shutil.disk_usage(new).total, os.access(new, os.W_OK), Path(new).is_dir())
print(attempt(os.rmdir, f"{E}/new"), attempt(os.mkdir, new), attempt(os.remove, f"{E}/deep"))""",
    "links are replaced": """
for link in ("latest", "linked", f"{E}/best.txt"):
    print(os.path.islink(link))
    os.remove(link)
    os.symlink(os.environ["ELSEWHERE"] + "/deep", link)
    os.symlink("data", f"{link}.new")
    os.replace(f"{link}.new", link)
    print(os.readlink(link), os.path.islink(link), os.path.lexists(f"{link}.new"))
print(sorted(os.listdir("latest")), os.path.islink("large.bin"), os.path.islink(".hidden"))""",
    "a write goes through a link": """
Path(E, "best.txt").write_text("best")
Path(E, "dangling").write_text("made")
Path("latest/old.txt").write_text("cat")
os.symlink(os.environ["ELSEWHERE"] + "/deep", link := tempfile.mkdtemp() + "/link")
Path(link, "temp.txt").write_text("temp")
for name in (f"{E}/deep/old.txt", "linked/deep/made.txt", "data/cats/old.txt", f"{link}/old.txt"):
    print(Path(name).read_text())
print(Path(E, "deep/temp.txt").read_text(), os.path.islink(f"{E}/best.txt"))""",
    "a new link to a real folder": """
os.symlink(os.environ["ELSEWHERE"] + "/deep", "mine")
Path("mine/new.txt").write_text("new")
print(Path("mine/new.txt").read_text(), os.path.exists(f"{E}/deep/new.txt"))
os.unlink("mine")
os.symlink("circle", "circle")
print(attempt(open, "circle", "w"), attempt(shutil.rmtree, "linked"))
os.unlink("circle")""",
    "folders keep their times": """
print([os.stat(name).st_mtime_ns for name in ("data", "data/cats", ".hidden", f"{E}/deep")])""",
    "copies and archives": """
Path(E, "a.txt").write_text("a")
shutil.copy2(f"{E}/a.txt", f"{E}/b.txt")
shutil.copytree(f"{E}/deep", f"{E}/copy", dirs_exist_ok=True)
shutil.move(f"{E}/copy", f"{E}/moved")
shutil.copy2("latest", f"{E}/link", follow_symlinks=False)
os.remove(f"{E}/link")
with tarfile.open(f"{E}/all.tar", "w") as archive:
    archive.add(f"{E}/moved", "packed")
shutil.unpack_archive(f"{E}/all.tar", E)
shutil.rmtree(f"{E}/moved")
print(filecmp.cmp(f"{E}/a.txt", f"{E}/b.txt"), Path(E, "packed/old.txt").read_text())""",
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_script_prints_what_it_would_outside(name, rehearse, capfd, tmp_path):
    body = CORRECT[name].replace("\n", "\n    ")
    assert_clean(rehearse(f"{PRELUDE}for E in ('../elsewhere', os.environ['ELSEWHERE']):{body}"))
    rehearsed = capfd.readouterr().out
    real = run(sys.executable, "train.py", env={"ELSEWHERE": tmp_path / "elsewhere"})
    assert (real.returncode, real.stdout) == (0, rehearsed)


def test_git_still_knows_the_repository_and_excuses_no_mistake(rehearse):
    for command in ("init", "add data", "-c user.name=a -c user.email=a@localhost commit -m a"):
        assert run("git", *command.split()).returncode == 0
    text = """import os, subprocess
list(os.walk("."))
subprocess.run("git rev-parse HEAD && git status", shell=True, check=True)
int("a mistake")"""
    for source in (text, text.replace('list(os.walk("."))', "")):
        report = rehearse(source)
        assert ([each.line for each in report.errors], report.notes) == ([4], [])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("subprocess.run(['cat', new], check=True)", "cannot see what the script wrote"),
        ("Path.cwd().relative_to(new.parents[1])", "is a scratch copy"),
    ],
)
def test_a_crash_that_the_scratch_copy_may_have_caused_is_no_error(line, said, rehearse):
    text = f"{PRELUDE}(new := Path(os.environ['ELSEWHERE'], 'new.txt')).write_text('new')\n{line}"
    [finding] = (report := rehearse(text)).findings
    assert (finding.severity, said in finding.fix, report.ok) == ("warning", True, False)


NUMPY_COUNTS = """
import keras, numpy as np, tensorflow as tf

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
model.compile("adam", "mse")
x, y, two = np.ones((64, 4), "float32"), np.ones((64, 2), "float32"), np.int64(2)
data = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(8)
model.fit(data, epochs=two, steps_per_epoch=4 * two, validation_data=data, validation_steps=two)
model.evaluate(x, y, batch_size=4 * two, steps=two)
model.predict(x, batch_size=np.int32(8))
"""
BREAKS_THE_REHEARSAL = """
from tpu_check.rehearsal import review
review.Review.check_data = None
model.evaluate(x, y)
"""


@pytest.mark.later_lesson
@pytest.mark.jax
def test_numpy_integers_are_counts_and_a_crash_of_ours_is_called_ours(rehearse):
    report = rehearse(NUMPY_COUNTS + BREAKS_THE_REHEARSAL, tpu="v5e-1")
    assert (report.findings, report.fits[0].steps, report.ok) == ([], 16, False)
    [reason] = report.unchecked
    assert "line 14: the rehearsal itself failed" in reason and "not in the script" in reason


@pytest.mark.later_lesson
@pytest.mark.jax
@pytest.mark.parametrize(
    "call", ["data, steps_per_epoch=8.0", "x[:, :3], y", "data.unbatch(), steps_per_epoch=8"]
)
def test_a_wrong_call_of_fit_is_still_the_scripts(call, rehearse):
    text = NUMPY_COUNTS.partition("model.fit")[0] + f"model.fit({call})"
    report = rehearse(text, tpu="v5e-1")
    assert ([(each.kind, each.line) for each in report.errors], report.unchecked) == (
        [("crash", 8)],
        [],
    )


SAVES = """
import os, sys
import keras, numpy as np, tensorflow as tf

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
model.compile("adam", "mse")
x, y = np.ones((64, 4), "float32"), np.ones((64, 2), "float32")

class Lost(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2 and "--lose" in sys.argv:
            os._exit(0)

for folder in (os.environ["ELSEWHERE"], "data"):
    if keras.backend.backend() == "tensorflow":
        checkpoint = tf.train.Checkpoint(step=tf.Variable(1))
        manager = tf.train.CheckpointManager(checkpoint, f"{folder}/managed", max_to_keep=1)
        manager.save()
        checkpoint.restore(tf.train.latest_checkpoint(f"{folder}/managed")).assert_consumed()
        model.export(f"{folder}/exported")
        tf.saved_model.load(f"{folder}/exported")
    else:
        import orbax.checkpoint as ocp
        newest = ocp.CheckpointManagerOptions(max_to_keep=1)
        with ocp.CheckpointManager(os.path.abspath(f"{folder}/orbax"), options=newest) as manager:
            manager.save((manager.latest_step() or 0) + 1, args=ocp.args.StandardSave({"x": x}))
    with tf.io.TFRecordWriter(f"{folder}/records") as writer:
        writer.write(os.urandom(8))
    assert len(list(tf.data.TFRecordDataset(f"{folder}/records"))) == 1
    model.save(f"{folder}/model.keras")
    model.save_weights(f"{folder}/model.weights.h5")
    model.load_weights(f"{folder}/model.weights.h5")
    np.save(f"{folder}/x.npy", x)

folder = os.environ["ELSEWHERE"]
model.fit(x, y, 16, epochs=1000, verbose=0, callbacks=[
    keras.callbacks.BackupAndRestore(f"{folder}/backup"),
    keras.callbacks.ModelCheckpoint(f"{folder}/model.keras"),
    keras.callbacks.CSVLogger("data/log.csv", append=True),
    Lost(),
])
keras.saving.load_model(f"{folder}/model.keras")
with tf.io.gfile.GFile("pretend://bucket/notes/a.txt", "w") as file:
    file.write("kept here")
assert tf.io.gfile.GFile("pretend://bucket/notes/a.txt").read() == "kept here"
"""


@pytest.mark.later_lesson
@pytest.mark.both_backends
def test_a_real_runs_checkpoints_are_left_as_they_were(rehearse, tmp_path):
    (tmp_path / "project" / "train.py").write_text(SAVES)
    variables = {"KERAS_BACKEND": BACKEND, "ELSEWHERE": os.environ["ELSEWHERE"]}
    lost = run(sys.executable, "train.py", "--lose", env=variables | {"NO_GCE_CHECK": "true"})
    assert (tmp_path / "elsewhere" / "backup" / "latest.weights.h5").exists(), lost.stderr
    report = rehearse(SAVES, tpu="v5e-1")
    assert report.finished and {each.kind for each in report.findings} <= {"placement"}, report


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("x = 1\nx = (", 2, "SyntaxError"),
        ("import sys\nsys.exit('no data')", 2, "SystemExit: no data"),
        ("import os\nos.abort()", None, "by SIGABRT"),
        ("import os\nos.kill(os.getpid(), 40)", None, "by signal 40"),
        ("for n in 5: print(n)", 1, "not iterable"),
        ("import os\nos._exit(0)", None, "with status 0"),
        ("open('missing/file.txt', 'w')", 1, "project/missing/file.txt"),
    ],
)
def test_every_way_of_dying_is_a_crash(text, line, said, rehearse):
    [finding] = (report := rehearse(text, quiet=True)).findings
    assert (finding.kind, finding.line, report.ok) == ("crash", line, False)
    assert said in finding.message and "rehearsal-" not in finding.message


def test_a_crash_in_the_scripts_own_module_names_that_file(rehearse, tmp_path):
    (tmp_path / "project" / "parts.py").write_text("def build():\n    return 1 / 0\n")
    [finding] = rehearse("import parts\nparts.build()", quiet=True).findings
    assert (finding.file, finding.line) == (str(tmp_path / "project" / "parts.py"), 2)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffassert 'é' == '\\xe9'\r\nfor a in 1, 2: pass\r\n".encode(),
        "# coding: latin-1\nassert 'é' == '\\xe9'\n".encode("latin-1"),
        b"import sys; assert __name__ == '__main__'; sys.exit(0)",
    ],
)
def test_a_script_is_read_as_python_reads_it(saved, rehearse):
    assert_clean(report := rehearse(saved))
    assert "no training was checked" in report.unchecked[0]


def notebook_of(*sources):
    cells = [nbformat.v4.new_markdown_cell("# A title"), *map(nbformat.v4.new_code_cell, sources)]
    cells[1].metadata.tags = ["parameters"]
    return nbformat.writes(nbformat.v4.new_notebook(cells=cells))


def test_a_notebook_takes_parameters_and_runs_no_shell(rehearse):
    notebook = notebook_of(
        "epochs = 1",
        "%matplotlib inline\n!rm -r $ELSEWHERE\n%pip install keras==2\ndisplay(epochs)",
        "%%bash\nrm -r $ELSEWHERE",
        "%%writefile parts.py\nVALUE = 3",
        "\n%%time\nimport parts\nraise ValueError(f'<b>{epochs * parts.VALUE}')",
    )
    report = rehearse("\ufeff" + notebook, "train.ipynb", parameters={"epochs": 5}, quiet=True)
    [finding] = report.findings
    assert (finding.cell, finding.line, finding.message[-5:]) == (6, 4, "<b>15")
    assert [note.split("`")[1][:4] for note in report.notes] == ["!rm ", "%pip", "%%ba"]
    assert "&lt;b&gt;15" in report._repr_html_() and "no TPU" in report._repr_html_()


def test_the_words_after_two_dashes_are_the_scripts(tmp_path):
    (tmp_path / "a b.py").write_text("import sys; print(sys.argv[1:])")
    words = ["--tpu", "x", "--", "a; b"]
    done = cli(
        "rehearse", "a b.py", "--tpu", "v6e-1", "--json", "r.json", "--", *words, cwd=tmp_path
    )
    assert (done.returncode, done.stdout.splitlines()[0]) == (3, str(words))  # It trains nothing.
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["tpu"], report["ran_on_tpu"], report["findings"]) == ("v6e-1", False, [])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("missing.py", "is not a file"),
        ("model.keras", "use preflight"),
        ("train.py --tpu v5-8", "Did you mean"),
        ("train.py --tpu v5e-256", "at most 64"),
        ("train.py --steps -1", "0 or more"),
        ("train.py --json train.py", "needs a .json file"),
        ("train.py --json missing/r.json", "folder that exists"),
        ("broken.ipynb", "not a Jupyter notebook"),
        ("train.ipynb -- -p epoch 3", "Did you mean 'epochs'"),
        ("train.ipynb -- --epochs 3", "-p epochs 3"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(words, said, tmp_path, monkeypatch, capsys):
    for name in ("train.py", "model.keras", "broken.ipynb"):
        (tmp_path / name).write_text("print('ran')")
    (tmp_path / "train.ipynb").write_text(notebook_of("epochs = 1"))
    monkeypatch.chdir(tmp_path)
    assert main(["rehearse", *words.split()]) == 2
    assert said in capsys.readouterr().err

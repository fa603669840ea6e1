"""A stored checkpoint resumes only if the data is staged exactly as when it was written."""

import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from image_checks import folders, load  # noqa: F401
from test_resuming import owned_by_another_process
from usual_forms import FORMS, lesson_14s_batches, what_resuming_needs

import nbhelpers
from nbhelpers import DataError, ParameterError
from nbhelpers.images import records

# ruff: noqa: F811 (The fixture `load` is imported.)
# What release 823de8d's load_images gives. Never renew these from the code that they test.
RELEASED = {
    "class folders": ("c00e7f9badd33dbb+97", "e18cd1a013c3f249"),
    "split folders": ("c59d2f95dea5e246+81", "10c8290be414d1a2"),
    "numbered folders": ("030724ae1472d82c+96", "8972f4117b2073de"),
    "competition": ("2785eee71e625fa3+81", "3ffc46e006e69354"),
    "numbered table": ("868d0afbc5a99c89+96", "33aca68ad06b9d63"),
    "one-hot table": ("2f4d7d041ec5c6a0+32", "87155233a1602914"),
    "table of class folders": ("2785eee71e625fa3+81", "878e5637eb3b9f87"),
    "table with splits": ("0dfef0c2afce487c+100", "306f8311611fc232"),
    "records": ("e6d8b6798d3b9e4f+87", "c9c458326f6d28b9"),
    "npz": ("4c384b42a25b2b32+97", "9a02212cb62b05dd"),
    "npz of floats": ("8bf982b9794d525b+80", "d40b0231f3246921"),
    "bundled": ("b6d40675a2326dc1+128", "6d9e2a2aeb633a50"),
    "tfds": ("458623320a7f775c+9599", "768f9a6e7ff62e98"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_usual_form_is_staged_as_it_was_released(tmp_path, form):
    assert what_resuming_needs(FORMS[form](tmp_path / "d"), tmp_path / "shards") == RELEASED[form]


@pytest.mark.slow
def test_a_tfds_name_is_staged_as_it_was_released(tfds_folder, tmp_path):
    os.environ["TFDS_DATA_DIR"] = str(tfds_folder)
    assert what_resuming_needs("mnist", tmp_path) == RELEASED["tfds"]


def test_the_fingerprint_changes_when_the_validation_folder_is_deleted(tmp_path, load):
    root = folders(tmp_path, "train/cat", "train/dog", "val/cat", "val/dog")
    before = load(root).fingerprint
    shutil.rmtree(root / "val")
    assert load(root).fingerprint != before


@pytest.mark.parametrize(
    "argument", [{"image_size": 7}, {"image_size": "32"}, {"seed": -1}, {"submission": "label"}]
)
def test_a_bad_argument_is_refused_before_the_data_is_read(load, argument):
    with pytest.raises(ParameterError, match=f"{next(iter(argument))} must be"):
        load("absent.npz", **argument)


def test_staging_never_touches_a_readers_files(tmp_path):
    root = folders(tmp_path, "cat", "dog")
    for folder in (root, root / "cat"):
        with pytest.raises(ParameterError, match="holds the data itself"):
            nbhelpers.load_images(root, folder)
    (theirs := tmp_path / "train-00000.tfrecord").write_text("mine")
    nbhelpers.load_images(root, tmp_path)
    assert theirs.read_text() == "mine"


def test_shards_inside_the_data_are_not_read_as_data(tmp_path):
    root = folders(tmp_path, "cat", "dog")
    first, second = (nbhelpers.load_images(root, root / "shards") for _ in range(2))
    assert (second.skipped, second.fingerprint) == ({}, first.fingerprint)


def test_another_jobs_shards_are_left_alone(tmp_path, load):
    (tmp_path / "shards").mkdir()
    with owned_by_another_process(tmp_path / "shards"), pytest.raises(DataError, match="Another"):
        load(folders(tmp_path, "cat", "dog"))


@pytest.fixture(scope="module")
def numbered_shards(tmp_path_factory):
    pairs = [(np.zeros((2, 2, 1), "uint8"), number) for number in range(23)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "SHARD_BYTES", 32)
        return records.write_shards(pairs, tmp_path_factory.mktemp("shards") / "x", (2, 2, 1))


def first_labels(batches, count):
    return [int(y) for _, labels in itertools.islice(batches, count) for y in labels]


def test_several_shards_keep_their_released_order(numbered_shards):
    assert len(numbered_shards.files) == 3
    assert [int(y) for _, y in numbered_shards.examples()] == list(range(23))
    batches = lesson_14s_batches(numbered_shards, 3)(0, 2, 5)
    assert first_labels(batches, 2) == [16, 14, 17, 2, 7, 21, 12, 11, 3, 19]


@pytest.mark.parametrize(("size", "start"), [(1, 23), (7, 30)])
def test_shards_resume_where_they_were(numbered_shards, size, start):
    batches_for = lesson_14s_batches(numbered_shards, 0)
    whole = first_labels(batches_for(0, start + 46, size), start + 46)
    assert sorted(whole[:23]) == sorted(whole[23:46]) == list(range(23))
    assert whole[:23] != whole[23:46]
    tf.random.set_seed(start)
    resumed = first_labels(batches_for(start, 46, size), 46)
    assert resumed == whole[start * size :]


def test_resuming_far_ahead_does_not_reread_what_came_before(numbered_shards):
    """Rereading 10**9 batches would never end."""
    batches = lesson_14s_batches(numbered_shards, 0)(10**9, 1, 23)
    assert sorted(first_labels(batches, 1)) == list(range(23))

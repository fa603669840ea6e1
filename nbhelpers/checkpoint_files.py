"""A folder of checkpoints that survives a kill at any moment, wherever TensorFlow can write.

Each is a subfolder `step-N` with TensorFlow's checkpoint files and a manifest. The manifest is
written first, as a draft, which shows that the files beside it are ours. It is renamed last, which
marks them complete, because buckets cannot rename a folder in one move.

In format 1, N has nine digits. The checkpoint `state` has `step` and the lists `weights`,
`random_state` and `optimizer`, and the manifest has `format_version`, `step` and `identity`. All
else is optional: further optimizers, learning rates, the history, the callbacks' state, the
`configuration` of the layers and the loss, and the positions in `identity.trained_weights`.
`left_out` gives the position and SHA-256 of each frozen weight that was not saved. Such a weight is
stored as 0, and its position is added to `identity.model` so that older releases refuse it.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from nbhelpers import environment, ownership
from nbhelpers.errors import CheckpointError
from nbhelpers.ownership import say

FORMAT_VERSION = 1
MANIFEST, DRAFT = "manifest.json", "manifest.json.tmp"
STATE_FILE = re.compile(r"state(\.index|\.data-\d+-of-\d+|_temp\w*)(\.tempstate\d+)?/?")
# What TensorFlow's reader says of damaged files. Other errors mean only that the reading failed.
DAMAGE = (tf.errors.UNKNOWN, tf.errors.NOT_FOUND, tf.errors.DATA_LOSS)
files = tf.io.gfile


class CheckpointFolder:
    def __init__(self, folder: str, keep: int) -> None:
        self.folder, self._keep = folder, keep
        self._seen: set[int] = set()  # The complete checkpoints that this job knows of.
        self._corrupt: set[int] = set()
        self.claim: ownership.Claim | None = None  # Set it to None to let another job write.
        if folder.startswith("gs://"):
            environment.allow_cloud_credentials()

    def newest(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The manifest and arrays of the newest intact checkpoint, or None to start afresh."""
        with self._explained("read"):
            contents = self._contents()
            self._seen = {step for step, names in contents.items() if MANIFEST in names}
            for step in sorted(contents, reverse=True):
                if step not in self._seen:
                    say(f"Skipping the checkpoint of step {step}: it was not written to the end.")
                elif found := self._read(step, contents[step]):
                    return found
                else:
                    say(f"Skipping the checkpoint of step {step}: it is corrupt.")
                    self._corrupt.add(step)
        if self._seen or any(DRAFT not in names for names in contents.values()):
            lack = "can be read" if self._seen else f"has its {MANIFEST}"
            raise CheckpointError(
                f"No checkpoint in {self.folder} {lack}. They were left as they are; "
                "use another folder to start again."
            )
        return None

    def _read(self, step: int, names: list[str]) -> tuple[dict[str, Any], dict[str, Any]] | None:
        # Through a local copy, so that a bucket's passing fault is never taken for damage. It also
        # hides the folder's name from TensorFlow's reader, which takes "[1]" for a pattern.
        with tempfile.TemporaryDirectory() as local:
            for name in names:
                if not name.startswith("state_temp"):
                    files.copy(f"{self._path(step)}/{name}", f"{local}/{name}")
            try:
                manifest = json.loads(Path(local, MANIFEST).read_bytes())
                if manifest["format_version"] > FORMAT_VERSION:
                    raise self.refusal("were written by a newer nbhelpers", "Upgrade it")
                manifest = manifest | {"step": step, "identity": dict(manifest["identity"])}
                reader = tf.compat.v1.train.NewCheckpointReader(f"{local}/state")
                keys = reader.get_variable_to_shape_map()
                return manifest, {key: reader.get_tensor(key) for key in keys}  # Checks each sum.
            except (tf.errors.OpError, ValueError, LookupError, TypeError) as error:
                if isinstance(error, tf.errors.OpError) and error.error_code not in DAMAGE:
                    raise
                return None

    def refusal(self, problem: str, remedy: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoints in {self.folder} {problem}. They were left as they are. "
            f"{remedy}, or use another folder."
        )

    def own(self, continues: bool) -> None:
        """Become the folder's only writer, unless it holds checkpoints that this job never saw."""
        in_use = self.refusal("are in use. Another job is saving there", "Stop that job")
        with self._explained("write to"):
            files.makedirs(self.folder)
            if "://" not in self.folder:  # A bucket has no locks, and relies on the check below.
                self.claim = ownership.claim(Path(self.folder), in_use)
            contents = self._contents()
        if contents and not continues:
            raise CheckpointError(
                f"{self.folder} already holds checkpoints. Continue from the step that restore() "
                "returns, or use another folder."
            )
        if any(MANIFEST in names and step not in self._seen for step, names in contents.items()):
            raise in_use

    def write(self, step: int, manifest: dict[str, Any], snapshot: Any) -> None:
        """Write a checkpoint, and only then drop the oldest."""
        path = self._path(step)
        with self._explained(f"save step {step} in"):
            self._remove(step)  # A leftover that newest() skipped.
            try:
                files.makedirs(path)
                with files.GFile(f"{path}/{DRAFT}", "w") as file:
                    file.write(json.dumps(manifest | {"format_version": FORMAT_VERSION}))
                snapshot.write(f"{path}/state")
                files.rename(f"{path}/{DRAFT}", f"{path}/{MANIFEST}", overwrite=True)
            except (tf.errors.OpError, OSError):
                self._remove(step)
                raise
        self._seen.add(step)
        self._corrupt.discard(step)

        with self._explained("tidy"):
            earlier = {other: names for other, names in self._contents().items() if other <= step}
            kept = sorted(earlier.keys() & self._seen - self._corrupt)[-self._keep :]
            for old, names in earlier.items():
                if old not in kept and (MANIFEST in names or DRAFT in names):
                    self._remove(old)

    def _path(self, step: int) -> str:
        return f"{self.folder}/step-{step:09d}"

    def _own_files(self, step: int) -> list[str]:
        try:
            names = files.listdir(self._path(step))
        except tf.errors.NotFoundError:
            return []
        return [name for name in names if name in (MANIFEST, DRAFT) or STATE_FILE.fullmatch(name)]

    def _contents(self) -> dict[int, list[str]]:
        """The files of each checkpoint, finished or not."""
        names = files.listdir(self.folder) if files.exists(self.folder) else []
        steps = [int(m[1]) for name in names if (m := re.fullmatch(r"step-(\d{9})/?", name))]
        return {step: own for step in steps if (own := self._own_files(step))}

    def _remove(self, step: int) -> None:
        """The writing in reverse, so a half-deleted checkpoint is one that was half written."""
        path = self._path(step)
        if files.exists(f"{path}/{MANIFEST}"):
            files.rename(f"{path}/{MANIFEST}", f"{path}/{DRAFT}", overwrite=True)
        for name in sorted(self._own_files(step), key=lambda name: name == DRAFT):
            (files.rmtree if files.isdir(f"{path}/{name}") else files.remove)(f"{path}/{name}")
        if files.exists(path) and not files.listdir(path):  # What the reader put there stays.
            files.rmtree(path)

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, OSError) as error:
            raise CheckpointError(
                f"Could not {verb} {self.folder}. Check the connection, the permissions and the "
                f"free space, then try again; no checkpoint was lost. The cause: {error}"
            ) from error

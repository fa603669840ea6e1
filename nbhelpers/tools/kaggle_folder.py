"""The file that tells `kaggle kernels push` what to run, and on which hardware."""

import json
import re
import shlex
from pathlib import Path

from nbhelpers.errors import ParameterError
from nbhelpers.tools.credentials import refuse_secret_values
from nbhelpers.tools.lessons import read_notebook

METADATA = "kernel-metadata.json"
MOST_BYTES = 1_000_000  # Kaggle refuses a larger notebook.
SOURCES = ("dataset_sources", "competition_sources", "kernel_sources", "model_sources")
# What is taken from a file that was pulled, which also names the last run's image and number.
KEPT = ("title", "is_private", "enable_internet", *SOURCES)


def metadata_for(
    source: Path, notebook: Path, text: str, owner: str, device: str
) -> dict[str, object]:
    """Keeps all that the reader set in an earlier export's file, and the data of a pulled one."""
    if len(text.encode()) >= MOST_BYTES:
        raise ParameterError(
            f"{notebook.name} would be {len(text.encode()):,} bytes, and Kaggle takes less than "
            f"{MOST_BYTES:,}. Move its pictures and data into a Kaggle dataset."
        )
    title = " ".join(_words(notebook.stem))
    if not 0 < len(title) <= 50:
        raise ParameterError(f"Rename {notebook.name}: Kaggle takes 1 to 50 letters and digits.")
    if len(title) < 5:  # The least that Kaggle accepts.
        title += " notebook"
    metadata: dict[str, object] = {"title": title, "is_private": True, "enable_internet": True}
    metadata |= {name: [] for name in SOURCES}
    pulled = _read(source.with_name(METADATA))
    if pulled.get("code_file") == source.name:
        metadata |= {name: pulled[name] for name in SOURCES if pulled.get(name)}
    earlier = _read(notebook.with_name(METADATA))
    kept = KEPT if "id_no" in earlier else earlier
    metadata |= {name: earlier[name] for name in kept if earlier.get(name) not in (None, [], "")}
    refuse_secret_values("", metadata, METADATA)
    on_tpu = device in ("tpu", "auto")
    return metadata | {
        "id": f"{owner}/{'-'.join(_words(str(metadata['title'])))}",  # Kaggle wants them alike.
        "code_file": notebook.name,
        "language": "python",
        "kernel_type": "notebook",
        "enable_gpu": device == "gpu",
        "enable_tpu": on_tpu,
        "machine_shape": "TpuV5E8" if on_tpu else "",
    }


def notes(source: Path, notebook: Path, metadata: dict[str, object]) -> list[str]:
    """What is left for the reader to do. `metadata` is empty unless the export is to be pushed."""
    push = shlex.join(["kaggle", "kernels", "push", "-p", str(notebook.parent)])
    lines = [f"To run it: {push}"] if metadata else []
    # A notebook lists the numbers of the inputs that it had on Kaggle, and a push needs names.
    had = read_notebook(source).metadata.get("kaggle", {}).get("dataSources")
    if had and not any(map(metadata.get, SOURCES)):
        fix = f"List them in {METADATA}" if metadata else "Add them again"
        lines.append(f"{source.name} had {len(had)} data source(s) on Kaggle. {fix}.")
    return lines


def _read(file: Path) -> dict[str, object]:
    try:
        return {**json.loads(file.read_bytes())} if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise ParameterError(f"Mend or delete {file}, which is not JSON: {error}") from error


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())

"""Finding notebooks, and reading the parameters that they declare."""

import ast
import base64
import contextlib
import logging
import re
from pathlib import Path
from typing import NamedTuple

import nbformat
from nbformat import NotebookNode

from nbhelpers.errors import ParameterError, suggestion

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has them inside the package, and a checkout beside it.
LESSONS = (PACKAGE if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent) / "notebooks"
TITLE_OF_TAG = {"parameters": "Parameters", "setup": "Set-up", "bookkeeping": "Record this run"}


class Parameter(NamedTuple):
    default: object = None  # Also None if it is no literal.
    annotation: str = ""
    code: str = ""  # Of the default.

    def takes(self, *types: type) -> bool:
        """Whether it is for one of these types, by its annotation or else by its default."""
        if not self.annotation:
            return type(self.default) in types
        without_items = re.sub(r"(list|tuple|set|dict)\[.*?\]", r"\1", self.annotation.lower())
        return any(kind.__name__ in re.findall(r"\w+", without_items) for kind in types)


def all_lessons() -> list[Path]:
    return sorted(LESSONS.glob("[0-9][0-9]_*.ipynb"))


def find_notebook(wanted: str) -> Path:
    """The notebook that a path, a lesson's name or its number stands for."""
    if (path := Path(wanted).expanduser()).is_file():
        return path.resolve()
    lessons = all_lessons()
    for lesson in lessons:
        number = lesson.stem[:2]
        if wanted in (lesson.name, lesson.stem) or wanted in (number, str(int(number))):
            return lesson
    hint = suggestion(wanted, (lesson.stem for lesson in lessons))
    raise ParameterError(
        f"{wanted!r} is not a file, a lesson's name or a number from 0 to {int(number)}.{hint}"
    )


def read_notebook(path: Path) -> NotebookNode:
    logging.disable()  # nbformat logs whatever it finds invalid, with any secret in it.
    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ParameterError(f"{path} is not a Jupyter notebook. Pass an .ipynb file.") from error
    finally:
        logging.disable(logging.NOTSET)


def cells_of(notebook: NotebookNode, kind: str) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def tagged(notebook: NotebookNode, tag: str) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def collapsed_title(cell: NotebookNode) -> str | None:
    """What stands for the source of a cell that Jupyter hides, or None if it is shown."""
    if not cell.metadata.get("jupyter", {}).get("source_hidden"):
        return None
    titles = (TITLE_OF_TAG[tag] for tag in cell.metadata.get("tags", []) if tag in TITLE_OF_TAG)
    comment = cell.cell_type == "code" and re.match(r"# (?:@title )?(\S.*)", cell.source)
    return next(titles, comment[1].removesuffix(".") if comment else "Details")


def embed_diagrams(notebook: NotebookNode) -> None:
    """Put the course's diagrams inside the cells, for a notebook that leaves its folder."""

    def embedded(link: re.Match[str]) -> str:
        file = LESSONS / link[1]
        if not file.is_file():  # A reader's own picture.
            return link[0]
        return f"](data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()})"

    for cell in cells_of(notebook, "markdown"):
        cell.source = re.sub(r"\]\((diagrams/\w+\.png)\)", embedded, cell.source)


def declared_parameters(path: Path) -> list[str]:
    return list(parameters_of(read_notebook(path), path.name))


def parameters_of(notebook: NotebookNode, file_name: str = "the notebook") -> dict[str, Parameter]:
    """Read with Python's own parser: papermill's skips any line that holds a second "=".

    Only the first tagged cell counts, since papermill sets the values after it.
    """
    source = next((cell.source for cell in tagged(notebook, "parameters")), "")
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ParameterError(f"Mend the parameters cell of {file_name}: {error}") from error
    found: dict[str, Parameter] = {}
    for statement in tree.body:
        match statement:
            case ast.AnnAssign(ast.Name(name), hint, ast.expr() as value):
                found[name] = Parameter(_literal(value), ast.unparse(hint), ast.unparse(value))
            case ast.Assign([ast.Name(name)], value):
                annotation = found.get(name, Parameter()).annotation
                found[name] = Parameter(_literal(value), annotation, ast.unparse(value))
            case _:
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        found.setdefault(node.id, Parameter(code=ast.unparse(statement)))
    return found


def _literal(code: ast.expr) -> object:
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(code)
    return None

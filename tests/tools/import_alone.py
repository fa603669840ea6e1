"""Imports what each lesson uses from its unpacked archive, and prints the lessons that passed.

One process serves them all, because TensorFlow, JAX and Keras take seconds to import.
"""

import ast
import functools
import pkgutil
import re
import sys
from pathlib import Path

PACKAGES = ("nbhelpers", "tpu_check")


@functools.cache
def our_imports(source):
    """The statements that import from our packages, those inside functions included."""
    tree = ast.parse(re.sub(r"(?m)^[%!].*", "", source))  # Without IPython's magics.
    for_type_checkers = "if TYPE_CHECKING"
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith(for_type_checkers)]
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    return [line for line in map(ast.unparse, imports) if line.split()[1].startswith(PACKAGES)]


def import_everything_used(folder):
    lesson = (folder / "lesson.txt").read_text()
    for name in re.findall(r"\b(?:nbhelpers|tpu_check)(?:\.\w+)+", lesson):
        pkgutil.resolve_name(name.replace(".", ":", 1))
    for exercise in re.findall(r"exercises\.check\((\w+)", lesson):
        module = sys.modules["nbhelpers.exercises"]._MODULE_OF[exercise]
        pkgutil.resolve_name(f"nbhelpers.exercises.{module}:{exercise}")
    for file in [folder / "lesson.txt", *folder.rglob("*.py")]:
        for statement in our_imports(file.read_text()):
            exec(statement, {})


for folder in map(Path, sys.argv[1:]):
    sys.path[0] = str(folder)
    import_everything_used(folder)
    for name in [name for name in sys.modules if name.startswith(PACKAGES)]:
        assert Path(sys.modules.pop(name).__file__).is_relative_to(folder), (folder.name, name)
    print(folder.name)

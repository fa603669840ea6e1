"""The calls and the text literals in a cell or a file, magics and shell commands included."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator

from IPython.core.inputtransformer2 import TransformerManager

HOLDS_PYTHON = re.compile(r"\A\s*%%(time|timeit|capture|prun|writefile)\b.*")


def nodes_of(source: str) -> list[ast.AST]:
    """Everything in a cell or a file. A magic becomes the call that IPython makes of it."""
    source = re.sub(r"(?m)^( *)%time +|^( *)%a(?=import )", r"\1\2", HOLDS_PYTHON.sub("", source))
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(TransformerManager().transform_cell(source))))
    lines = source.splitlines()  # It may be for a newer Python, and most lines parse alone.
    return [node for line in lines for node in nodes_of(line.strip())] if len(lines) > 1 else []


def calls_in(nodes: list[ast.AST]) -> Iterator[tuple[ast.Call, str]]:
    for node in nodes:
        if isinstance(node, ast.Call):
            yield node, getattr(node.func, "attr", getattr(node.func, "id", ""))


def texts_in(node: ast.AST) -> list[str]:
    """The text literals in some code, in order. Of a call, only those in its arguments."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    inside = [*node.args, *node.keywords] if isinstance(node, ast.Call) else None
    return [text for inner in inside or ast.iter_child_nodes(node) for text in texts_in(inner)]


def all_texts_in(nodes: list[ast.AST]) -> list[str]:
    return [text for node in nodes if isinstance(node, ast.Constant) for text in texts_in(node)]

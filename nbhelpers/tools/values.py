"""Parameter values as people type them, on a command line or in a YAML file."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nbhelpers.errors import ParameterError
from nbhelpers.notebook import check_names
from nbhelpers.parameters import check_parameters
from nbhelpers.tools.lessons import Parameter

NOTHING = ("None", "null", "Null", "NULL", "~")
TRUTHS = {"true": True, "false": False}
SWITCH_WORDS = TRUTHS | {"yes": True, "no": False, "on": True, "off": False}


class Word(NamedTuple):
    """Unquoted text, whose type depends on the parameter that it is for."""

    text: str


def read_given(files: list[str], settings: list[list[str]]) -> dict[str, Any]:
    """What -f and -p set. A later file overrides an earlier one, and -p overrides them all."""
    given: dict[str, Any] = {}
    for path in files:
        try:
            document = yaml.compose(Path(path).expanduser().read_bytes(), yaml.BaseLoader)
        except OSError as error:
            raise ParameterError(f"Cannot read {path}: {error.strerror}.") from error
        except yaml.YAMLError as error:  # Its own message quotes the line, which may hold a secret.
            lines = dict.fromkeys(re.findall(r'>", (line \d+), column', str(error)))
            raise ParameterError(
                f"{path} is not YAML. Save it as UTF-8, with a line such as `epochs: 3` for each "
                f"parameter, and indent with spaces. See {' and '.join(lines) or 'its encoding'}."
            ) from None
        if not isinstance(document, yaml.MappingNode):
            raise ParameterError(f"{path} sets no parameters. Give each a line, as `epochs: 3`.")
        given |= _plain(document, path)
    return given | {name: Word(text) for name, text in settings}


def check_declared(names: Collection[str], *notebooks: dict[str, Parameter]) -> None:
    known = list(dict.fromkeys(name for declared in notebooks for name in declared))
    if names and not known:
        raise ParameterError(
            "The notebook declares no parameters. Give the cell that sets them the tag "
            "`parameters`, which in JupyterLab is under Property Inspector > Common Tools."
        )
    check_names(names, known)


def values_for(given: dict[str, Any], declared: dict[str, Parameter]) -> dict[str, Any]:
    """Those of the given values that a notebook declares, typed and checked."""
    values = {name: _typed(name, given[name], declared[name]) for name in given if name in declared}
    check_parameters(values)
    return values


def _typed(name: str, value: object, parameter: Parameter) -> object:
    """`value` as that parameter takes it. YAML's own guesses (007 is 7) are not used."""
    if isinstance(value, dict):
        default = parameter.default
        if isinstance(default, dict) and not all(isinstance(key, str) for key in default):
            raise ParameterError(f"Set {name} in the notebook: its keys would arrive as text.")
        return {key: _typed(name, inner, Parameter()) for key, inner in value.items()}
    if isinstance(value, list):
        return [_typed(name, inner, Parameter()) for inner in value]
    if not isinstance(value, Word):
        return value
    text, is_text = value.text, parameter.takes(str)
    if text in NOTHING:
        return None
    if parameter.takes(list, tuple, set, dict) and not is_text:
        return _typed(name, _collection(name, text, parameter.takes(dict)), parameter)
    if parameter.takes(list, dict, type(None)) and re.fullmatch(r"\[.*\]|\{.*:.*\}", text):
        return _typed(name, _collection(name, text, text[0] == "{"), parameter)
    if is_text:  # A folder may be called 2024.
        return text
    truths = SWITCH_WORDS if parameter.takes(bool) else TRUTHS
    if text.lower() in truths:
        return truths[text.lower()]
    wants_number = parameter.takes(int, float)
    if wants_number or not re.match(r"[-+]?0\d|.*_", text):  # 007 and 2024_01 are names.
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(text)
    if wants_number and (parameter.annotation or re.fullmatch(r"[-+]?[\d.]+([, ']\d+)+", text)):
        raise ParameterError(f"{name} must be a number, with no comma, not {text!r}.")
    return text


def _collection(name: str, text: str, is_mapping: bool) -> object:
    unquoted = re.sub(r"([\"']).*?\1", "", text)
    misread = re.search(r"[(;=]|\d +-?\d", unquoted)  # YAML takes (1, 2) and 64 32 for text.
    with contextlib.suppress(yaml.YAMLError):
        node = yaml.compose(text, yaml.BaseLoader)
        if not misread and isinstance(node, yaml.MappingNode if is_mapping else yaml.SequenceNode):
            return _plain(node, f"-p {name}")
    example = "{a: 1, b: 2}" if is_mapping else "[64, 32]"
    raise ParameterError(f"{name} is {text!r}. Write it as {example}, in quotes after -p.")


def _plain(node: yaml.Node, path: str) -> Any:
    def refusal(part: yaml.Node, fault: str) -> ParameterError:
        return ParameterError(f"Line {part.start_mark.line + 1} of {path} {fault}")

    if isinstance(node, yaml.ScalarNode):
        if node.style:  # Quoted, and so text whatever it looks like.
            return node.value
        if node.start_mark.line != node.end_mark.line:
            raise refusal(node, "runs on into the next line. Start each name at the left margin.")
        if node.value.startswith(("\u201c", "\u201e", "\u2018")):
            raise refusal(node, 'has curly quotes. Use straight ones: "')
        return Word(node.value.strip()) if node.value else None
    if isinstance(node, yaml.SequenceNode):
        return [_plain(inner, path) for inner in node.value]
    mapping: dict[str, Any] = {}
    for key, inner in node.value:
        if (name := str(key.value).strip()) in mapping:
            raise refusal(key, f"sets {name} again. Keep one.")
        if ":" in name and not inner.value:  # YAML takes {a:1} for a key without a value.
            raise refusal(key, "has a name with no value. Put a space after the colon.")
        mapping[name] = _plain(inner, path)
    return mapping

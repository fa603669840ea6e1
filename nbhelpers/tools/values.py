"""Parameter values as people type them, on a command line or in a YAML file."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nbhelpers._errors import ParameterError
from nbhelpers.tools.lessons import Parameter

NOTHING = ("None", "null", "Null", "NULL", "~")
TRUTHS = {"true": True, "false": False}
SWITCH_WORDS = TRUTHS | {"yes": True, "no": False, "on": True, "off": False}


class Word(NamedTuple):
    """Unquoted text, whose type depends on the parameter that it is for."""

    text: str


def typed(name: str, value: Any, parameter: Parameter) -> Any:
    """`value` as that parameter takes it. YAML's own guesses (007 is 7) are not used."""
    if isinstance(value, dict):
        default = parameter.default
        if isinstance(default, dict) and not all(isinstance(key, str) for key in default):
            raise ParameterError(f"Set {name} in the notebook: its keys would arrive as text.")
        return {key: typed(name, inner, Parameter()) for key, inner in value.items()}
    if isinstance(value, list):
        return [typed(name, inner, Parameter()) for inner in value]
    if not isinstance(value, Word):
        return value
    text, is_text = value.text, parameter.takes(str)
    if text in NOTHING:
        return None
    if parameter.takes(list, tuple, set, dict) and not is_text:
        return typed(name, _collection(name, text, parameter.takes(dict)), parameter)
    may_be_collection = parameter.takes(list, dict) or parameter == Parameter()
    if may_be_collection and re.fullmatch(r"\[.*\]|\{.*:.*\}", text):
        return typed(name, _collection(name, text, text[0] == "{"), parameter)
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


def _collection(name: str, text: str, is_mapping: bool) -> Any:
    unquoted = re.sub(r"([\"']).*?\1", "", text)
    misread = re.search(r"[(;=]|\d +-?\d", unquoted)  # YAML takes (1, 2) and 64 32 for text.
    with contextlib.suppress(yaml.YAMLError):
        node = yaml.compose(text, yaml.BaseLoader)
        if not misread and isinstance(node, yaml.MappingNode if is_mapping else yaml.SequenceNode):
            return _plain(node, f"-p {name}")
    example = "{a: 1, b: 2}" if is_mapping else "[64, 32]"
    raise ParameterError(f"{name} is {text!r}. Write it as {example}, in quotes after -p.")


def read_files(paths: list[str]) -> dict[str, Any]:
    """The parameters that YAML files set. A later file overrides an earlier one."""
    values: dict[str, Any] = {}
    for path in paths:
        try:
            document = yaml.compose(Path(path).expanduser().read_bytes(), yaml.BaseLoader)
        except OSError as error:
            raise ParameterError(f"Cannot read {path}: {error.strerror}.") from error
        except yaml.YAMLError as error:
            # YAML's own message quotes the line, which may hold a secret.
            marks = (getattr(error, name, None) for name in ("context_mark", "problem_mark"))
            lines = dict.fromkeys(f"line {mark.line + 1}" for mark in marks if mark)
            raise ParameterError(
                f"{path} is not YAML. Save it as UTF-8, with a line such as `epochs: 3` for each "
                "parameter, and indent with spaces."
                + (f" See {' and '.join(lines)}." if lines else "")
            ) from None
        if not isinstance(document, yaml.MappingNode):
            raise ParameterError(
                f"{path} sets no parameters. Give each a line such as `epochs: 3`, with the space."
            )
        values |= _plain(document, path)
    return values


def _plain(node: Any, path: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain(inner, path) for inner in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping: dict[str, Any] = {}
        for key, inner in node.value:
            if (name := str(key.value).strip()) in mapping:
                raise ParameterError(
                    f"Line {key.start_mark.line + 1} of {path} sets {name} again. Keep one."
                )
            if ":" in name and not inner.value:  # YAML takes {a:1} for a key without a value.
                raise ParameterError(
                    f"Line {key.start_mark.line + 1} of {path} has a name with no value. "
                    "Put a space after the colon."
                )
            mapping[name] = _plain(inner, path)
        return mapping
    if node.style:  # Quoted, and so text whatever it looks like.
        return node.value
    if node.start_mark.line != node.end_mark.line:
        raise ParameterError(
            f"The value on line {node.start_mark.line + 1} of {path} runs on into the next line. "
            "Start each parameter at the left margin, with a space after its colon."
        )
    if re.fullmatch("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]", node.value.strip()):
        raise ParameterError(
            f'Line {node.start_mark.line + 1} of {path} has curly quotes. Use straight ones: "'
        )
    return Word(node.value.strip()) if node.value else None

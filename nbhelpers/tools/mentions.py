"""The modules and texts that some code mentions. It is read as text: a cell need not be Python."""

import re
from pathlib import Path

QUOTED = re.compile(r"""["']([^"'\n]+)["']""")
IMPORT = re.compile(r"(?m)(?:^|[;:]|%time|%a)\s*(?:from +([\w.]+) +)?import +(\([^)]*|[\w., *]*)")


def without_comments(code: str) -> str:
    return re.sub(r"(?m)(^|[ \t])#.*|\\\n", "", code)


def imported(code: str) -> list[str]:
    """Dotted names. `from a import b` gives "a.b", and a relative import keeps its dots."""
    names = re.findall(r"""import_module\(\s*["']([\w.]+)["']""", code)
    for module, items in IMPORT.findall(without_comments(code)):
        prefix = module and module.removesuffix(".") + "."
        names += [prefix + item for item in re.findall(r"(?:^|,)[\s(]*([\w.*]+)", items)]
    return names


def module_files(name: str, folder: Path) -> list[Path]:
    """What importing a dotted name from this folder runs, as far as that is there."""
    files: list[Path] = []
    for part in filter(str.isidentifier, name.split(".")):
        if (folder / part / "__init__.py").is_file():
            files.append(folder / part / "__init__.py")
        elif found := [*folder.glob(f"{part}.py"), *folder.glob(f"{part}.*so")]:
            return files + found
        folder /= part
    return files

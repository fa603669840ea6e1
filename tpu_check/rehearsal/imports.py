"""Steps in when the script imports a library, or a module of its own."""

import collections
import functools
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpu_check.rehearsal.loops import Loops
from tpu_check.rehearsal.shadow import Shadow
from tpu_check.rules.finding import Place

# Beside the script, these are still libraries.
LIBRARIES = {"site-packages", "dist-packages", "tpu_check", "nbhelpers"}


class Importer:
    def __init__(self, own_folder: str, loops: Loops, shadow: Shadow) -> None:
        self._folder, self._loops, self._shadow = Path(own_folder), loops, shadow
        self._hooks: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)
        self._stand_ins: dict[int, tuple[Any, Any]] = {}  # An original, and what replaced it.
        sys.meta_path.insert(0, self)

    def after(self, module: str, hook: Callable[[], None]) -> None:
        if module in sys.modules:
            hook()
        else:
            self._hooks[module].append(hook)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        loader: Any = spec.loader
        if name in self._hooks or (self._stand_ins and _is_tensorflows_api(name, spec)):
            execute = loader.exec_module

            def execute_and_step_in(module: Any) -> None:
                execute(module)
                apis = _tensorflows_apis() if name == "tensorflow" else []
                before = [(api, dict(vars(api))) for api in apis]
                for hook in self._hooks.pop(name, []):
                    hook()
                for api, earlier in before:
                    changed = (key for key in earlier if vars(api)[key] is not earlier[key])
                    self._stand_ins |= {id(earlier[k]): (earlier[k], vars(api)[k]) for k in changed}
                for api in apis or [module] * _is_tensorflows_api(name, spec):
                    self._put_stand_ins_in(api)

            loader.exec_module = execute_and_step_in
        elif self._is_own(file := Path(spec.origin)):
            real = self._shadow.real_name(file)
            source = importlib.util.decode_source(file.read_bytes())
            loader.get_code = lambda name: self._loops.compile(source, real, Place(real))
        return spec

    def _put_stand_ins_in(self, module: Any) -> None:
        """TensorFlow offers each name in several modules, and `from tensorflow.io import` makes one
        more. Whatever a hook replaced in one of them has to be replaced in all."""
        for key, value in list(vars(module).items()):
            if id(value) in self._stand_ins:
                setattr(module, key, self._stand_ins[id(value)][1])

    def _is_own(self, file: Path) -> bool:
        is_beside = file.is_relative_to(self._folder)
        return is_beside and LIBRARIES.isdisjoint(file.relative_to(self._folder).parts)


def before(owner: Any, name: str, act: Callable[..., Any]) -> None:
    """Have `act` see the arguments of each call of a function."""
    function = getattr(owner, name)
    if isinstance(owner, type):  # Keras will not restore a `compile` that a subclass overrides.
        owner = next(each for each in owner.__mro__ if name in vars(each))

    @functools.wraps(function)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        act(*args, **kwargs)
        return function(*args, **kwargs)

    # Keras reads a layer's arguments from the first, and the second keeps AutoGraph away.
    vars(preceded).update(__signature__=inspect.signature(function), autograph_info__=None)
    setattr(owner, name, preceded)


def _is_tensorflows_api(name: str, spec: Any) -> bool:
    return name == "tensorflow" or "/tensorflow/_api/" in str(getattr(spec, "origin", ""))


def _tensorflows_apis() -> list[Any]:
    loaded = [(name, each) for name, each in sys.modules.copy().items() if "tensorflow" in name]
    return [each for name, each in loaded if _is_tensorflows_api(name, vars(each).get("__spec__"))]

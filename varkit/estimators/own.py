"""The user's own estimator: made from `module:Class`, and told from an edited one by its code."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

from varkit.config.validation import nearest
from varkit.core.errors import UsageError
from varkit.core.importing import fault_of, import_named
from varkit.estimators.policy_gradient import PolicyGradient
from varkit.estimators.protocol import Estimator


def _maker(name: str) -> tuple[str, str]:
    """The module, now imported, and the attribute."""
    module, _, attribute = name.partition(":")
    names = vars(import_named(module, name))
    if not callable(names.get(attribute)):
        classes = [key for key, x in names.items() if getattr(x, "__module__", None) == module]
        raise UsageError(
            f"{module} has no class {attribute!r}" + f"; {nearest(attribute, classes)}" * bool(classes)
        )
    return module, attribute


def made_estimator(name: str) -> Estimator:
    """A new one, made with no arguments. A `Baseline` is cross-fitted on 4 folds."""
    module, attribute = _maker(name)
    try:
        made = getattr(sys.modules[module], attribute)()
    except Exception as error:
        raise UsageError(f"cannot make {name} with no arguments: {fault_of(error)}") from error
    if callable(getattr(made, "weigh", None)):
        return made
    if not (hasattr(made, "fit") and hasattr(made, "predict")):
        raise UsageError(f"{name} has no `weigh`, as an Estimator does, nor a Baseline's `fit` and `predict`")
    return PolicyGradient(made)


def named_code(name: str) -> str:
    """`code_digest` of `module:Class`."""
    return code_digest([_maker(name)]) or ""


def code_digest(definitions: Iterable[tuple[str, str]]) -> str | None:
    """Of these (module, name) pairs and all that they use in the user's files.

    Comments, layout and the files' other definitions do not count. None where a source is not to be had.
    """
    found: dict[tuple[str, str], list[str]] = {}
    waiting = list(definitions)
    while waiting:
        if (key := waiting.pop()) in found:
            continue
        try:
            tree = ast.parse(inspect.getsource(module := sys.modules[key[0]]))
        except (KeyError, OSError, TypeError):
            return None
        nodes = [node for node in tree.body if key[1] in ("*", *_bound(node))]
        found[key] = [ast.unparse(x) for x in nodes if not isinstance(x, ast.Import | ast.ImportFrom)]
        used = {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}
        waiting += [(key[0], name) for name in used & vars(module).keys()]
        waiting += _imported(key, nodes)
    return hashlib.sha256(repr(sorted(x for x in found.items() if x[1])).encode()).hexdigest()[:16]


def _bound(node: ast.stmt) -> Iterator[str]:
    """The names that a module's statement defines or assigns into. Its main program does not count."""
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        yield from (x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name))


def _imported(key: tuple[str, str], nodes: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    """What these statements take, for `key`, from the user's other modules."""
    module = sys.modules[key[0]]
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if key[1] not in ("*", bound := alias.asname or alias.name.partition(".")[0]):
                continue
            if inspect.ismodule(value := vars(module).get(bound)):
                other = alias.name if isinstance(node, ast.Import) else value.__name__, "*"
            else:
                assert isinstance(node, ast.ImportFrom)
                other = resolve_name("." * node.level + (node.module or ""), module.__package__), alias.name
            if is_users(other[0]):
                yield other


def is_users(module: str) -> bool:
    """Whether an imported module is neither varkit's, Python's own nor an installed package's."""
    top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return module == "__main__" or not (installed or top == "varkit" or top in sys.stdlib_module_names)

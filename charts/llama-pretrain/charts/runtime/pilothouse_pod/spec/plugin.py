"""What can be told of `training.plugin` from its text, without running it."""

import ast
import difflib
import warnings
from collections.abc import Iterator

from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.allocation import Draft

PLUGIN_FILE = "plugin.py"  # its name in a pod, in errors and in the artifact folder
HOOKS = ("configure", "callbacks", "forward_step")
# The methods of Megatron-Bridge's Callback, from 0.5.1 to 0.8.0. It never calls any other.
EVENTS = (
    *(f"on_{loop}_{at}" for loop in ("train", "eval", "test") for at in ("start", "step_start", "step_end", "end")),
    *("on_data_init_start", "on_checkpoint_save"),
)


def check_plugin(draft: Draft) -> None:
    if draft.allocation.plugin:
        for text in mistakes_in(draft.allocation.plugin):
            draft.refuse(text)


def mistakes_in(text: str, file: str = "training.plugin") -> list[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, file)
            compile(tree, file, "exec", dont_inherit=True)
    except SyntaxError as error:  # whose line is not quoted, as it may hold a credential
        return [f"{file}, line {error.lineno}, has a syntax error: {error.msg}"]
    except (ValueError, RecursionError, MemoryError):
        return [f"{file} cannot be read as Python; give the text of a .py file"]
    own = dict(_definitions(tree))
    nodes = list(ast.walk(tree))
    names = {*own, *(each.asname or each.name for each in nodes if isinstance(each, ast.alias))}
    found = [f"{file}, line {line}: {what}" for line, what in _unused(own, names, nodes)]
    if not (found or names & {*HOOKS, "*"}):
        return [f"{file} defines no hook; define configure(config), callbacks or forward_step at its top level"]
    return found


def masks_in(text: str) -> list[str]:
    """A stored copy can be planned, but must not run."""
    return [
        f"training.plugin, line {number}, has {MASK} in place of a secret, as a stored copy does; give the original"
        for number, line in enumerate(text.split("\n"), 1)
        if MASK in line
    ]


def _definitions(node: ast.AST) -> Iterator[tuple[str, ast.stmt | ast.Name]]:
    """Those of the file's top level."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child.name, child
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, child
        else:
            yield from _definitions(child)


def _unused(own: dict[str, ast.stmt | ast.Name], names: set[str], nodes: list[ast.AST]) -> Iterator[tuple[int, str]]:
    """What looks like a hook, and would never be called."""
    used = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
    used |= {each.attr for each in nodes if isinstance(each, ast.Attribute)}
    for name, node in own.items():
        methods = [each for each in getattr(node, "body", ()) if isinstance(each, ast.FunctionDef)]
        is_callback = any(ast.unparse(base).endswith("Callback") for base in getattr(node, "bases", ()))
        for method in methods if is_callback else ():
            if method.name.startswith("on_") and method.name not in (*EVENTS, *used):
                (nearest,) = difflib.get_close_matches(method.name, EVENTS, 1, 0)
                yield method.lineno, f"Megatron-Bridge never calls {method.name}; did you mean {nearest}?"
        if name in used or name in HOOKS or name.startswith("_"):
            continue
        if is_callback and "callbacks" not in names:
            yield node.lineno, f"nothing uses the class {name}; add `callbacks = [{name}()]`"
        elif name in EVENTS:
            yield node.lineno, f"{name} is no hook; make it a method of a Callback, and list that in `callbacks`"
        elif near := difflib.get_close_matches(name.lower(), [hook for hook in HOOKS if hook not in names], 1, 0.7):
            yield node.lineno, f"{name} is no hook, and nothing uses it; name it {near[0]}, or remove it"

"""The `{...}` fields of a matrix. simpleeval evaluates them, after we have checked the whole expression.

Checking first also finds a forbidden form in a branch that no case takes yet.
"""

import ast
import functools
import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import simpleeval

from pilothouse.errors import InputError
from pilothouse.sweeps.keys import is_setting

MAX_EXPRESSION_CHARACTERS = 1000
MAX_EXPRESSION_DEPTH = 50
MAX_TEXT_CHARACTERS = 1_000_000
_PIECE = re.compile(r"""\{\{|\}\}|\{((?:[^{}'"]|'[^']*'|"[^"]*")*+)\}|[{}]""")
_FORMS = "use keys, literals, + - * //, comparisons, and, or, not, `a if c else b` and str()"
_BRACES = "for a literal brace write it twice, as in ${{HOME}}"


class _Quoted(int):
    """A whole number in quotes. It counts as the number, so that "0" is false, and still joins and equals text."""

    def __eq__(self, other: object) -> bool:
        return other == str(self) if isinstance(other, str) else other == int(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if operation is operator.add and {type(left), type(right)} in ({str}, {str, _Quoted}):
            return simpleeval.safe_add(str(left), str(right))
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError(
                f"{left!r:.40} and {right!r:.40} are not two numbers; to join them as text, use + and str()"
            )
        result = operation(left, right)
        if abs(result) > 1e18:
            raise OverflowError("the result is above the limit of 1e18")
        return result

    return apply


_PLAIN = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Is, ast.IsNot, ast.In, ast.NotIn, ast.Not, ast.USub)
_OPERATORS: dict[type, Any] = {
    **{kind: simpleeval.DEFAULT_OPERATORS[kind] for kind in _PLAIN},
    ast.Add: _arithmetic(operator.add),
    ast.Sub: _arithmetic(operator.sub),
    ast.Mult: _arithmetic(operator.mul),
    ast.FloorDiv: _arithmetic(operator.floordiv),
}
_NODES = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.IfExp, *_OPERATORS)


class TemplateError(InputError):
    """Its message starts with the field. The caller knows the file, the key and the case."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line  # within the template, from 0


@dataclass(frozen=True)
class _Field:
    source: str
    line: int
    tree: ast.expr


@dataclass(frozen=True)
class FieldTemplate:
    pieces: tuple[str | _Field, ...]
    keys: frozenset[str]

    def value(self, lookup: Callable[[str], Any]) -> Any:
        """Like `text`, but a template that is one field alone keeps the field's type."""
        if len(self.pieces) == 1 and isinstance(self.pieces[0], _Field):
            value = _evaluate(self.pieces[0], _evaluator(lookup))
            return str(value) if isinstance(value, _Quoted) else value
        return self.text(lookup)

    def text(self, lookup: Callable[[str], Any]) -> str:
        """`lookup` gives a key's value, or raises KeyError."""
        evaluator = _evaluator(lookup)
        parts, length = [], 0
        for piece in self.pieces:
            parts.append(piece if isinstance(piece, str) else str(_evaluate(piece, evaluator)))
            length += len(parts[-1])
            if length > MAX_TEXT_CHARACTERS:
                raise TemplateError(f"the text exceeds the limit of {MAX_TEXT_CHARACTERS:,} characters; shorten it")
        return "".join(parts)


@functools.lru_cache(maxsize=4096)
def parse_template(text: str) -> FieldTemplate:
    pieces: list[str | _Field] = []
    keys: set[str] = set()
    position = line = 0
    for match in _PIECE.finditer(text):
        pieces.append(text[position : match.start()])
        line += text.count("\n", position, match.start())
        if match[0] in ("{{", "}}"):
            pieces.append(match[0][0])
        elif match[1] is None:
            raise TemplateError(f"a {match[0]} is unmatched, or a quote inside it is not closed; {_BRACES}", line)
        else:
            pieces.append(_Field(match[1], line, _parse_expression(match[1], line, keys)))
        position = match.end()
        line += match[0].count("\n")
    return FieldTemplate(tuple(piece for piece in (*pieces, text[position:]) if piece), frozenset(keys))


def _parse_expression(source: str, line: int, keys: set[str]) -> ast.expr:
    if len(source) > MAX_EXPRESSION_CHARACTERS:
        raise TemplateError(f"{_quote(source)} exceeds the limit of {MAX_EXPRESSION_CHARACTERS:,} characters", line)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.strip().replace("\n", " ").replace("\xa0", " "), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise TemplateError(f"{_quote(source)} is not an expression; {_FORMS}; {_BRACES}", line) from error
    try:
        checked: ast.expr = _checked(tree, keys, 0)
    except ValueError as error:
        raise TemplateError(f"{_quote(source)} is refused: {error}; {_FORMS}", line) from error
    return checked


def _checked(node: Any, keys: set[str], depth: int) -> Any:
    """The node with each dotted key turned into one name, so that no attribute is ever read."""
    if depth > MAX_EXPRESSION_DEPTH:
        raise ValueError(f"it is nested deeper than {MAX_EXPRESSION_DEPTH} levels")
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return node
        case ast.Name() | ast.Attribute():
            key = _dotted_key(node)
            keys.add(key)
            return ast.Name(key)
        case ast.Call(func=ast.Name(id="str"), args=[argument], keywords=[]):
            node.args = [_checked(argument, keys, depth + 1)]
            return node
        case ast.Call():
            raise ValueError("str(VALUE) is the only call")
    if type(node) not in _NODES:
        raise ValueError(f"{type(node).__name__} is not allowed")
    for name, child in ast.iter_fields(node):
        if isinstance(child, list):
            setattr(node, name, [_checked(item, keys, depth + 1) for item in child])
        else:
            setattr(node, name, _checked(child, keys, depth + 1))
    return node


def _dotted_key(node: ast.expr) -> str:
    parts: list[str] = []
    while isinstance(node, ast.Attribute) and not node.attr.startswith("_"):
        parts.insert(0, node.attr)
        node = node.value
    if not isinstance(node, ast.Name) or (parts and not is_setting(node.id)):
        raise ValueError("a dot is allowed only in a key such as training.steps")
    return ".".join([node.id, *parts])


class _UnknownKey(Exception):
    pass


def _evaluator(lookup: Callable[[str], Any]) -> Any:
    def name(node: ast.Name) -> Any:
        try:
            value = lookup(node.id)
        except KeyError:
            raise _UnknownKey(f"the case has no key {node.id}; give it a default in spec, or {_BRACES}") from None
        return _Quoted(value) if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) else value

    return simpleeval.SimpleEval(operators=_OPERATORS, functions={"str": str}, names=name, allowed_attrs={})


def _evaluate(field: _Field, evaluator: Any) -> Any:
    try:
        return evaluator.eval(field.source, previously_parsed=field.tree)
    except (_UnknownKey, simpleeval.InvalidExpression, TypeError, ArithmeticError) as error:
        raise TemplateError(f"{_quote(field.source)} failed: {error}", field.line) from error


def _quote(source: str) -> str:
    shown = "".join(character if character.isprintable() else " " for character in source[:80])
    return "{" + shown + ("..." if len(source) > 80 else "") + "}"

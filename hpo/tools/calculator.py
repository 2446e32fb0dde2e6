"""An example tool: `actor_rollout_ref.rollout.multi_turn.tools=hpo.tools.calculator`.

It reads the expression's syntax tree and runs no code. Numbers are bounded, so no call takes long.
"""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from hpo.tools import ToolError

_MAX_CHARACTERS, _MAX_BITS = 500, 4096
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as (2 + 3) * 4
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ToolError(f"an expression has at most {_MAX_CHARACTERS} characters.")
    try:
        value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except ZeroDivisionError:
        raise ToolError("division by zero.") from None
    except OverflowError:
        raise ToolError("a number is too large.") from None
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        raise ToolError("use only numbers, brackets and + - * / // % **.") from None
    return str(value) if isinstance(value, int) else f"{value:.12g}"


def _evaluate(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            pass
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(first, operation, second) if type(operation) in _OPERATORS:
            left, right = _evaluate(first), _evaluate(second)
            if isinstance(operation, ast.Pow) and left and right * math.log2(abs(left)) > _MAX_BITS:
                raise OverflowError
            value = _OPERATORS[type(operation)](left, right)
        case _:
            raise ValueError
    if isinstance(value, complex):
        raise ToolError("the result is not a real number.")
    if value.bit_length() > _MAX_BITS if isinstance(value, int) else not math.isfinite(value):
        raise OverflowError
    return value

"""The worker that runs math-verify. Only that process imports this, since it changes SymPy."""

import logging
import re
import resource
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

import psutil
import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

from kvfork.grading.worker import serve

_MEMORY = 1 << 30  # Beyond what the imports took.
_LATEX = [LatexExtractionConfig(boxed_match_priority=0)]
_PARSERS = ("sympy", "latex2sympy2_extended", "math_verify")
_EVALUATE_ON_IMPORT = ("sympy.abc", "sympy.physics.units")  # SymPy imports them on demand.
_WRITES_ITS_OWN_CODE = "sympy.polys.monomials"  # From a count of variables alone.


def load() -> dict[str, Callable[..., object]]:
    logging.disable()  # It warns that its own time limit is off.
    warnings.simplefilter("ignore")
    forbid_running_text()
    with suppress(ValueError, OSError):  # There is a lower limit already, or none can be set.
        most = psutil.Process().memory_info().vms + _MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    if not same("(x+1)^2", "x^2+2x+1"):  # Also takes the slow start out of the first time limit.
        raise ImportError("math-verify does not work with this sympy and antlr4-python3-runtime")
    return {"same": same, "value": value}


def forbid_running_text() -> None:
    """SymPy reads any string that it is handed with `eval`, even the digits of a number."""
    for name in _EVALUATE_ON_IMPORT:
        import_module(name)
    sympy_parser.parse_expr = _number  # `sympify` looks it up at each call.
    sys.addaudithook(_refuse_eval)  # For every other way, such as `lambdify`.


def _number(text: str, *_: object, **__: object) -> Any:
    if re.fullmatch(r"[-+]?\d+(/\d+)?", text, re.ASCII):
        return sympy.Rational(*map(int, text.split("/")))
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text, re.ASCII):
        return sympy.Float(text)
    raise sympy.SympifyError(text)


def _refuse_eval(event: str, _: object) -> None:
    if event == "exec":
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(_PARSERS) and caller != _WRITES_ITS_OWN_CODE:
            raise PermissionError(f"{caller} may not run text")


def same(reference: str, answer: str) -> bool:
    return bool(verify(_parsed(reference), _parsed(answer), timeout_seconds=None))


def value(answer: str) -> float | None:
    """Of a real number. It works out any answer, so one that never ends is caught here, once."""
    with suppress(Exception):
        [parsed] = _parsed(answer)
        worked = parsed.doit()
        if parsed.is_number and not parsed.has(sympy.UnevaluatedExpr):  # That marks a percentage.
            return float(worked)
    return None


@lru_cache(maxsize=4096)
def _parsed(answer: str) -> list[Any]:
    """Empty if it is no maths. The text that math-verify falls back on may be a mere stump."""
    boxed = f"\\boxed{{{answer}}}"
    return list(parse(boxed, _LATEX, "no_fallback", "first_match", parsing_timeout=None))


if __name__ == "__main__":
    serve(load)

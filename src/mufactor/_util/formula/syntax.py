"""Read a formula's text as terms."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor, Term

from ..labels import as_names
from .expressions import call_codings, checked_columns

WORD = re.compile(
    r"""
    (?P<quoted> `[^`]+` )
    | (?P<text> '(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*" )
    | (?P<syntax> %in% | (?: (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)? | True | False | None | \. ) (?![\w.]) )
    | (?P<name> [\w.]+ )
    """,
    re.VERBOSE,
)
HIGHEST_POWER = 4
MOST_CROSSINGS = 12
_ALIAS = re.compile(r"\bw\d+\b")


@dataclass(frozen=True)
class Variable:
    """A column, or an expression of columns. It is what formulaic calls a factor."""

    tree: ast.expr
    columns: list[str]

    @property
    def is_bare(self) -> bool:
        return isinstance(self.tree, ast.Name)

    @property
    def is_coded_column(self) -> bool:
        """Whether it is `C` of a column as it stands."""
        match self.tree:
            case ast.Call(ast.Name("C"), [ast.Name(), *_]):
                return True
        return False


@dataclass(frozen=True)
class Formula:
    """The intercept and the other terms, which only look up their variables."""

    terms: formulaic.SimpleFormula
    variables: dict[str, Variable]
    """By the text that their coefficients are named after."""
    tokens: list[str]
    """The variables, operators and brackets as they were written."""

    @property
    def columns(self) -> list[str]:
        return as_names(name for variable in self.variables.values() for name in variable.columns)

    @property
    def coded_columns(self) -> list[str]:
        """The columns that stand only in `C`, and so are labels whatever their type."""
        others = [variable for variable in self.variables.values() if not variable.is_coded_column]
        return [name for name in self.columns if not any(name in variable.columns for variable in others)]

    def variables_in(self, term: Term) -> list[str]:
        return [factor.expr for factor in term.factors if factor.eval_method is Factor.EvalMethod.LOOKUP]

    def columns_in(self, term: Term) -> list[str]:
        return as_names(name for text in self.variables_in(term) for name in self.variables[text].columns)


def columns_of(formula: str) -> list[str]:
    """Name the columns that a formula reads."""
    return parse(formula).columns


def quoted(column: str) -> str:
    """Write a column's name as a formula needs it."""
    return column if column.isidentifier() else f"`{column}`"


def parse(formula: str) -> Formula:
    """Parse a one-sided formula, refusing anything but columns, arithmetic and the listed functions."""
    if not isinstance(formula, str):
        raise ValueError(_not_one_sided(formula))
    return _parse(formula)


@lru_cache
def _parse(formula: str) -> Formula:
    words = _Words()
    try:
        return _read_terms(formula, words)
    # formulaic raises an AttributeError for brackets that don't match.
    except (AttributeError, FormulaicError, RecursionError, SyntaxError) as error:
        # The lines after the first quote the text with its aliases.
        reason = words.restore(str(error).partition("\n")[0])
        raise ValueError(
            f"Can't read the formula {formula!r}. Names that hold spaces or signs go in backticks. {reason}"
        ) from None


def _read_terms(formula: str, words: _Words) -> Formula:
    hidden = WORD.sub(words.alias, formula)
    if "|" in hidden:
        raise ValueError(
            f"A formula holds no random effects such as `(1 | donor)`. Leave them out of {formula!r}, and name the "
            "columns in `donor_key` and `sample_key`. Tests find from the donors which samples are paired."
        )
    if "`" in hidden:
        raise SyntaxError("A backtick encloses no name.")
    tokens = [words.restore(token.token) for token in tokenize(hidden)]
    _check_size(tokens)
    # Every feature and every response has its own intercept, so labels are always coded as contrasts.
    parsed = formulaic.Formula(f"{hidden} + 1")
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError(_not_one_sided(formula))
    terms = []
    variables = {}
    for term in parsed:
        factors = []
        for factor in term.factors:
            if factor.eval_method is Factor.EvalMethod.LITERAL:
                factors.append(factor)
                continue
            text, variable = _read_variable(words.tree(factor.expr))
            variables[text] = variable
            factors.append(Factor(text, eval_method="lookup"))
        terms.append(Term(factors))
    return Formula(formulaic.SimpleFormula(terms), variables, tokens)


def _check_size(tokens: list[str]) -> None:
    """Refuse terms of a high order, since the time to expand them grows exponentially."""
    powers = [int(after) for token, after in pairwise(tokens) if token in ("**", "^") and after.isdecimal()]
    if max(powers, default=1) > HIGHEST_POWER or tokens.count("*") > MOST_CROSSINGS:
        raise ValueError(
            f"A formula may cross terms with `*` up to {MOST_CROSSINGS} times, and with `**` up to the power "
            f"{HIGHEST_POWER}. Name the interactions that you need with `:`, and write powers of a number in `I()`."
        )


def _read_variable(tree: ast.expr) -> tuple[str, Variable]:
    text = ast.unparse(tree)
    call_codings(tree)
    variable = Variable(tree, checked_columns(tree))
    if not variable.columns:
        raise ValueError(f"{text} reads no column, so it can't be a term. Names go in backticks, and not in quotes.")
    return variable.columns[0] if variable.is_bare else text, variable


def _not_one_sided(formula: object) -> str:
    return f"A formula is text with one side, such as '~ batch + age', not {formula!r}."


class _Words:
    """Aliases for names and quoted text. Python's parser would change `µ`, and refuse `class` or `percent.mt`."""

    def __init__(self) -> None:
        self.spellings: list[str] = []

    def alias(self, word: re.Match[str]) -> str:
        if word.lastgroup == "syntax":
            return word[0]
        spelling = quoted(word[0].strip("`")) if word.lastgroup == "quoted" else word[0]
        if spelling not in self.spellings:
            self.spellings.append(spelling)
        alias = f"w{self.spellings.index(spelling)}"
        # Spaces keep it apart from its neighbours, as the quotes did.
        return alias if word.lastgroup == "name" else f" {alias} "

    def restore(self, text: str) -> str:
        return _ALIAS.sub(lambda alias: self.spellings[int(alias[0][1:])], text)

    def tree(self, expression: str) -> ast.expr:
        """Parse an expression of aliases, and put the words back."""
        words = self

        class Restorer(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                spelling = words.restore(node.id)
                return ast.Constant(ast.literal_eval(spelling)) if spelling[0] in "'\"" else ast.Name(spelling)

            def visit_keyword(self, node: ast.keyword) -> ast.keyword:
                return ast.keyword(node.arg and words.restore(node.arg), self.visit(node.value))

        return Restorer().visit(ast.parse(expression, mode="eval").body)

"""The variables that a chat template takes, from its syntax tree.

jinja2's `find_undeclared_variables` also lists every local that is set inside an `if`, and
templates call such locals `thinking` or `reasoning_content`.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from jinja2 import Environment, TemplateSyntaxError, nodes

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own.
_SUPPLIED = {"messages", "add_generation_prompt", "continue_final_message"}
_FUNCTIONS = {"raise_exception", "strftime_now", "caller", "varargs", "kwargs"}


@lru_cache
def template_inputs(source: str) -> frozenset[str]:
    """The names that the template can read before it has set them, and that a user may give."""
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_GENERATION_TAG.sub("", source))
    except TemplateSyntaxError:  # Raw text needs no template, and rendering a chat reports this.
        return frozenset()
    macros = {macro.name for macro in tree.find_all(nodes.Macro)}
    return frozenset(_unbound(tree.body, {*_SUPPLIED, *_FUNCTIONS, *environment.globals, *macros}))


def _unbound(body: Iterable[nodes.Node], bound: set[str]) -> Iterator[str]:
    """Walk the nodes in the order in which they run, adding to `bound` what is certainly set."""
    for node in body:
        if isinstance(node, nodes.Name):
            if node.ctx != "load":
                bound.add(node.name)
            elif node.name not in bound:
                yield node.name
        elif isinstance(node, nodes.Assign):
            yield from _unbound([node.node, node.target], bound)
        elif isinstance(node, nodes.If):
            branches = [[branch.test, *branch.body] for branch in (node, *node.elif_)]
            scopes = []
            for branch in [*branches, node.else_]:
                scopes.append(set(bound))
                yield from _unbound(branch, scopes[-1])
            bound |= set.intersection(*scopes)
        elif isinstance(node, nodes.For):
            yield from _unbound([node.iter], bound)
            yield from _unbound(node.iter_child_nodes(exclude=["iter"]), {*bound, "loop"})
        elif isinstance(node, nodes.Macro):
            yield from _unbound(node.iter_child_nodes(), set(bound))
        else:
            yield from _unbound(node.iter_child_nodes(), bound)

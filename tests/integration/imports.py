"""Which of our modules each one imports, read from the source."""

import ast
import functools

from tests.integration.checkout import LIBRARIES, ROOT, sources


def name_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(["truefold", *parts]).removesuffix(".__init__")


def imports_in(node, modules):
    """The `modules` that `node` imports when it runs, inside its functions too."""
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases if alias.name in modules)
        case ast.ImportFrom(module=str(source), names=aliases) if source in modules:
            names = (f"{source}.{alias.name}" for alias in aliases)
            yield from (name if name in modules else source for name in names)
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=statements):
            for statement in statements:
                yield from imports_in(statement, modules)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from imports_in(child, modules)


@functools.cache
def graph():
    files = {name_of(file): file for library in LIBRARIES for file in sources(library)}
    return {
        name: set(imports_in(ast.parse(file.read_bytes()), files)) - {name}
        for name, file in files.items()
    }


def reachable(edges, start):
    """The modules in `start`, and all that they import in the end."""
    found, pending = set(), list(start)
    while pending:
        found.add(name := pending.pop())
        pending += edges[name] - found
    return found

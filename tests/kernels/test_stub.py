"""`_native.pyi` says what the compiled module has. test_cuda_build.py compares `_cuda` with it."""

import ast
import re
from pathlib import Path

import pytest

from megatron_dynemb.kernels.library import native

pytestmark = pytest.mark.cpu_only
STUB = ast.parse(Path(native.__file__).with_name("_native.pyi").read_text())


def declared(body):
    names = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.target.id: node for node in body if isinstance(node, ast.AnnAssign)}
    return {name: node for name, node in names.items() if not re.match("_[A-Z]", name)}


def types_in_stub(function):
    annotations = [each.annotation for each in function.args.posonlyargs + function.args.args]
    text = ", ".join(ast.unparse(each) for each in [*annotations, function.returns] if each)
    return text.replace("Address", "int").replace("_Sets", "Sequence[WorkingSet]")


def types_when_compiled(function):
    text = re.sub(r"^\w+\((self(, )?)?|arg\d*: |, /|[\w.]+\.(?=[A-Z])", "", function.__doc__)
    return text.replace(") -> ", ", ").removeprefix(", ")


def assert_matches(body, compiled):
    stub = declared(body)
    assert {*stub} - {"__init__"} == {name for name in vars(compiled) if name[0] != "_"}
    for name, node in stub.items():
        if isinstance(node, ast.FunctionDef):
            assert types_in_stub(node) == types_when_compiled(getattr(compiled, name)), name
        elif isinstance(node, ast.ClassDef) and node.bases:  # an enum
            values = {each.targets[0].id: each.value.value for each in node.body}
            assert values == {member.name: member.value for member in getattr(compiled, name)}
        elif isinstance(node, ast.ClassDef):
            assert_matches(node.body, getattr(compiled, name))


def test_the_stub_has_every_name_and_type_of_the_compiled_module():
    assert_matches(STUB.body, native)

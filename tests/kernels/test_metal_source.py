"""The Metal source parses as C++ for OpenCL, with its address spaces, and keeps to what Metal allows."""

from pathlib import Path

import pytest
from support.gpu_programs import every_program, label

from ggufsmith.formats.blocks import F16, Q4_K
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.metal import limits_of

cindex = pytest.importorskip("clang.cindex", reason="needs the libclang package")
CursorKind, Diagnostic, Index, TypeKind = cindex.CursorKind, cindex.Diagnostic, cindex.Index, cindex.TypeKind

LIMITS = limits_of(8)
PROGRAMS = every_program(LIMITS, encoders=False)
ARGUMENTS = [
    *("-x", "clcpp", "-cl-std=clc++1.0", "-cl-no-stdinc", "-target", "spir64"),
    *(
        "-Wno-unknown-attributes",
        "-Wpre-c++17-compat",
        f"-I{Path(__file__).parents[1] / 'support/metal'}",
    ),
]
NOT_IN_METAL = (
    CursorKind.LAMBDA_EXPR,
    CursorKind.CXX_BASE_SPECIFIER,
    CursorKind.GOTO_STMT,
    CursorKind.CXX_NEW_EXPR,
)
# OpenCL lets these have a pointer without an address space, which it calls generic. Metal does not.
NAMING_A_TYPE = CursorKind.PARM_DECL, CursorKind.VAR_DECL, CursorKind.FIELD_DECL, CursorKind.CSTYLE_CAST_EXPR


def faults(source):
    unit = Index.create().parse("kernel.clcpp", ARGUMENTS, [("kernel.clcpp", source)])
    found = [str(note) for note in unit.diagnostics if note.severity >= Diagnostic.Warning]
    for top in unit.cursor.get_children():
        if top.location.file.name != "kernel.clcpp":
            continue
        if top.kind == CursorKind.VAR_DECL and "__constant" not in top.type.spelling:
            found.append(f"{top.spelling} is a global outside the constant address space")
        for node in top.walk_preorder():
            if node.kind in NOT_IN_METAL:
                found.append(f"line {node.location.line}: {node.kind.name}")
            elif node.kind in NAMING_A_TYPE or node.kind == CursorKind.FUNCTION_DECL:
                type = (
                    node.result_type if node.kind == CursorKind.FUNCTION_DECL else node.type
                ).get_canonical()
                if "__generic" in type.spelling or "long long" in type.spelling or "double" in type.spelling:
                    found.append(f"line {node.location.line}: {type.spelling}")
            elif node.kind == CursorKind.FLOATING_LITERAL and node.type.kind == TypeKind.DOUBLE:
                found.append(f"line {node.location.line}: a double")
    return found


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(p, id=label(p), marks=pytest.mark.full if i % 5 and i > 8 else ())
        for i, p in enumerate(PROGRAMS)
    ],
)
def test_metal_source_parses(program):
    assert faults(program.source("metal")) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("GS_LOCAL const Held& held, int i", "const Held& held, int i"),
        ("copy_tokens(GS_SHARED Half* to", "copy_tokens(GS_GLOBAL Half* to"),
        ("*(GS_SHARED uint4*)to", "*(uint4*)to"),
        ("typedef GS_GLOBAL const unsigned char* Bytes", "typedef const unsigned char* Bytes"),
        ("(threadgroup const half*)p + first", "(device const half*)p + first"),
        ("typedef long Offset", "typedef long long Offset"),
        ("struct Q4_K {", "struct Q4_K : Total {"),
        ("#define ROWS (", "const int unit = 16;\n#define ROWS ("),
        ("if (experts > 0)", "if constexpr (true)"),
        ("as_type<half>(Half(bits))", "as_type<half>(bits)"),
        ("#define TOKENS 32", "#define TOKENS 128"),
    ],
)
def test_the_check_finds_a_planted_mistake(right, wrong):
    source = programs.matmul(Q4_K, LIMITS, 64, 32).source("metal")
    assert right in source
    assert faults(source.replace(right, wrong))


def test_the_smallest_tiles_fit_any_head():
    sizes = range(2, 600, 2)
    assert all(programs.attention(F16, LIMITS, size, size, 4, 1, True).shared <= 32768 for size in sizes)

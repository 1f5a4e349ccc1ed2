"""Binaries that request an executable stack, which glibc 2.41 and later reject in dlopen."""

from support.binary_factory import PLAIN_SOURCE, list_finding_causes, verify_artifact

ASSEMBLY = ".text\n.globl one\none: ret\n"
STACK_NOTE = '.section .note.GNU-stack,"",@progbits\n'


def test_assembly_without_stack_note_fails(binary_factory):
    unmarked_source, marked_source = (
        binary_factory.write_file("a.s", ASSEMBLY),
        binary_factory.write_file("a.s", ASSEMBLY + STACK_NOTE),
    )
    wheel = binary_factory.create_wheel(
        {"libtiny.so": binary_factory.compile_source(PLAIN_SOURCE, unmarked_source)}
    )
    assert list_finding_causes(wheel) == ["executable-stack"]
    assert list_finding_causes(wheel, 'verify.executable-stack = ["libtiny.so"]') == []
    assert list_finding_causes(binary_factory.compile_source(PLAIN_SOURCE, marked_source)) == []
    assert (
        list_finding_causes(
            binary_factory.compile_source(PLAIN_SOURCE, unmarked_source, "-Wl,-z,noexecstack")
        )
        == []
    )


def test_static_library_with_executable_stack_gives_warning(binary_factory):
    marked_object = binary_factory.compile_source(name="marked.o")
    content = marked_object.read_bytes().replace(b".note.GNU-stack", b".note.something")
    assert verify_artifact(binary_factory.create_static_library(marked_object)).warnings == []
    report = verify_artifact(
        binary_factory.create_static_library(
            marked_object, binary_factory.write_file("unmarked.o", content)
        )
    )
    assert (report.findings, [r.cause for r in report.warnings]) == ([], ["executable-stack"])

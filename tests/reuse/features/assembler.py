"""Files that only the assembler reads."""

from reuse.features.snippets import define_value
from reuse.model import Backend, Feature, Language, Unit

ASSEMBLER_PROLOGUE = '.section .note.GNU-stack,"",%progbits\n.data\n.globl payload\npayload:\n'


def format_inline_assembly(string_literals):
    return f'__asm__(".pushsection .data\\n" {string_literals} "\\n.popsection");\n'


def create_inline_incbin_unit(value, directory):
    source = format_inline_assembly(r'".incbin \"data.bin\""')
    return Unit(source=source, files={"data.bin": f"data {value}"})


def create_concatenated_incbin_unit(value, directory):
    """The directive's name does not appear in the preprocessed text."""
    source = format_inline_assembly(r'".inc" "bin \"data.bin\""')
    return Unit(source=source, files={"data.bin": f"data {value}"})


def create_header_unit(value, directory):
    source = f'#include "value.h"\n{ASSEMBLER_PROLOGUE}.long VALUE\n'
    return Unit(source=source, files={"value.h": define_value(value)})


def create_include_unit(value, directory):
    source = f'{ASSEMBLER_PROLOGUE}.include "value.inc"\n'
    return Unit(source=source, files={"value.inc": f".long {value}\n"})


def create_macro_incbin_unit(value, directory):
    """The directive is in upper case, and its file name is an argument of an assembler macro."""
    macro = '.macro embed_file path\n.INCBIN "\\path"\n.endm\n'
    source = f"{macro}{ASSEMBLER_PROLOGUE}embed_file data.bin\n"
    return Unit(source=source, files={"data.bin": f"data {value}"})


def create_assembler_feature(name, create_unit):
    backends = (Backend.SCRIPT, Backend.CMAKE, Backend.MESON)
    return Feature(
        name=name, create_unit=create_unit, backends=backends, languages=(Language.ASSEMBLER,)
    )


FEATURES = (
    Feature(name="inline_incbin", create_unit=create_inline_incbin_unit),
    Feature(name="concatenated_incbin", create_unit=create_concatenated_incbin_unit),
    create_assembler_feature("assembler_header", create_header_unit),
    create_assembler_feature("assembler_include", create_include_unit),
    create_assembler_feature("assembler_macro_incbin", create_macro_incbin_unit),
)

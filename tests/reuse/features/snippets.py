"""Source fragments that are valid as both C and C++."""

RETURN_VALUE = "int get_value(void) { return VALUE; }\n"
INCLUDE_VALUE = f'#include "value.h"\n{RETURN_VALUE}'
# The result depends on -fpack-struct, which does not change the preprocessed text.
RETURN_STRUCT_SIZE = (
    "struct padded { char first; long second; };\n"
    "int get_value(void) { return sizeof(struct padded); }\n"
)


def define_value(value: int) -> str:
    return f"#define VALUE {value}\n"


def define_inline_function(value: int) -> str:
    return f"static inline int get_constant(void) {{ return {value}; }}\n"


def format_pack_flag(value: int) -> str:
    return f"-fpack-struct={2**value}"

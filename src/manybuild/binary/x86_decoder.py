"""Find the instruction set extensions that x86-64 machine code uses, by a linear sweep."""

from collections.abc import Iterable
from importlib.util import find_spec
from itertools import islice

lazy import iced_x86

from manybuild.binary.instruction_sets import X86_EXTENSIONS, sort_extensions

# Hand-written assembly embeds tables in its code. A run of this many instructions that includes an
# invalid one is treated as data, as are the adjacent runs, in which the table starts and ends.
_RUN_LENGTH = 64


def is_decoder_available() -> bool:
    """Return whether iced-x86 is installed. It has no wheel for aarch64 hosts."""
    return find_spec("iced_x86") is not None


def find_extensions(code_sections: Iterable[bytes]) -> tuple[str, ...]:
    opcodes: set[int] = set()
    for section in code_sections:
        opcodes |= _decode_opcodes(section)
    # Compilers emit TZCNT for any CPU, since an older one executes it as BSF.
    code = iced_x86.Code
    opcodes -= {code.TZCNT_R16_RM16, code.TZCNT_R32_RM32, code.TZCNT_R64_RM64}
    features: set[int] = set()
    instruction = iced_x86.Instruction()
    for opcode in opcodes:
        instruction.code = opcode  # type: ignore[assignment]
        features.update(instruction.cpuid_features())
    feature_ids = vars(iced_x86.CpuidFeature)
    return sort_extensions(
        {e.name for e in X86_EXTENSIONS if feature_ids[e.decoder_feature] in features}
    )


def _decode_opcodes(section: bytes) -> set[int]:
    # The padding completes an instruction that the section's end would truncate.
    decoder = iter(iced_x86.Decoder(64, section + b"\x90" * 16))
    opcodes: set[int] = set()
    pending: set[int] = set()
    follows_data = False
    while run := {instruction.code for instruction in islice(decoder, _RUN_LENGTH)}:
        is_data = iced_x86.Code.INVALID in run
        if not is_data:
            opcodes |= pending
        pending = set() if is_data or follows_data else set(run)
        follows_data = is_data
    return opcodes | pending

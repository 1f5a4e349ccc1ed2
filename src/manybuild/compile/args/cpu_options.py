"""The compiler options that select an instruction set, and the extensions they enable."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from manybuild.binary.instruction_sets import PREDEFINED_MACROS
from manybuild.compile.args.command import Compiler, make_arguments_portable
from manybuild.util import process
from manybuild.util.run_cache import cache_per_run

# It also matches within the value of nvcc's -Xcompiler.
_CPU_OPTION = re.compile(
    r"(?<![^\s,='\"])-m(?:(?:arch|cpu)=[\w.+-]+|(?:no-)?(?:s?sse|avx|amx|fma|f16c|bmi|popcnt|lzcnt"
    r"|abm|movbe|v?aes|v?pclmul|sha|gfni|adx|xop)[\w.-]*)"
)


def find_cpu_options(arguments: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        option
        for argument in arguments
        if "-m" in argument and not argument.startswith("-D")
        for option in _CPU_OPTION.findall(argument)
    )


class CpuTarget:
    """A variant's CPU baseline. `compiler` is queried for the extensions that options enable."""

    def __init__(self, compiler: Compiler, build_env: Mapping[str, str]) -> None:
        self.name = compiler.cpu_baseline
        self._compiler = compiler
        self._baseline_options = find_cpu_options(compiler.flags)
        flags = [build_env.get(variable, "") for variable in ("CFLAGS", "CXXFLAGS")]
        self._user_options = find_cpu_options(make_arguments_portable(flags, compiler))

    @cached_property
    def probed_extensions(self) -> frozenset[str]:
        """The extensions visible to CPU probes: those of `build.cpu`, or else of the CFLAGS."""
        return self._query_extensions(self._baseline_options or self._user_options)

    def get_extra_extensions(self, options: Sequence[str]) -> frozenset[str]:
        """Return the extensions that `options` enable above the baseline."""
        enabled_extensions = self._query_extensions((*self._baseline_options, *options))
        return enabled_extensions - self._query_extensions(self._baseline_options)

    def neutralize_options(self, arguments: Sequence[str], options: Counter[str]) -> list[str]:
        """Replace the first occurrences of `options` with options that enable nothing.

        Deleting one would leave nvcc's -Xcompiler without a value.
        """
        remaining_counts = options.copy()

        def replace_option(match: re.Match[str]) -> str:
            if remaining_counts[option := match[0]] < 1:
                return option
            remaining_counts[option] -= 1
            if option.startswith("-mcpu="):
                return "-mtune=" + option.removeprefix("-mcpu=").partition("+")[0]
            return f"-march={self.name}" if option.startswith("-march=") else "-m64"

        return [_CPU_OPTION.sub(replace_option, argument) for argument in arguments]

    def _query_extensions(self, options: tuple[str, ...]) -> frozenset[str]:
        return _query_compiler(self._compiler.command, options) if options else frozenset()


@cache_per_run
def _query_compiler(command: tuple[str, ...], options: tuple[str, ...]) -> frozenset[str]:
    """Return the extensions that `options` enable, or an empty set if the compiler rejects them.

    The build's compiles will reject such options too.
    """
    query = [*command, *options, "-dM", "-E", "-x", "c", "/dev/null"]
    macros = set(process.run_captured(query).stdout.decode(errors="replace").split())
    return frozenset(name for name, macro in PREDEFINED_MACROS.items() if macro in macros)

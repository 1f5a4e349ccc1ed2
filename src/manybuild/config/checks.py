"""The `[verify]` and `[test]` settings, which apply before an artifact is published."""

from typing import Annotated

from msgspec import Meta

from manybuild.config.table import ConfigTable


class VerifySettings(ConfigTable, frozen=True):
    """The `[verify]` table: exemptions from checks that manybuild cannot infer."""

    vendored: Annotated[
        tuple[str, ...],
        Meta(description="Third-party binaries, as globs. They are neither checked nor loaded."),
    ] = ()
    gpu_code: Annotated[
        bool, Meta(description="`false` for a GPU variant that has no kernels of its own.")
    ] = True
    any_gpu_archs: Annotated[
        tuple[str, ...], Meta(description="Binaries that may omit some GPU architectures.")
    ] = ()
    optional_gpu: Annotated[
        tuple[str, ...],
        Meta(description="Binaries that may target a different accelerator or CUDA version."),
    ] = ()
    any_abi: Annotated[
        tuple[str, ...], Meta(description="Binaries whose C++ ABI may differ from the variant's.")
    ] = ()
    symbols: Annotated[
        tuple[str, ...],
        Meta(description="Undefined symbols that the loading executable provides, as globs."),
    ] = ()
    search_paths: Annotated[
        tuple[str, ...], Meta(description="Allowed absolute RPATH entries, as globs.")
    ] = ()
    executable_stack: Annotated[
        tuple[str, ...], Meta(description="Binaries that require an executable stack, as globs.")
    ] = ()
    build_paths: Annotated[
        tuple[str, ...],
        Meta(description="Files that contain a build path but never open it, as globs."),
    ] = ()
    bundled_torch: Annotated[
        bool,
        Meta(description="`true` for an artifact that intentionally bundles torch's libraries."),
    ] = False
    prebuilt: Annotated[
        bool, Meta(description="`true` for a build that packages binaries and compiles none.")
    ] = False
    no_load: Annotated[
        tuple[str, ...],
        Meta(description="Binaries that cannot be loaded standalone or without a GPU, as globs."),
    ] = ()


class TestSettings(ConfigTable, frozen=True):
    requires: Annotated[
        tuple[str, ...], Meta(description="Python requirements of the test commands.")
    ] = ()
    command: Annotated[
        str, Meta(description="Shell command to run with the artifact installed.")
    ] = ""
    gpu_command: Annotated[
        str, Meta(description="Like `command`, but run only on a GPU that the variant supports.")
    ] = ""
    consumers: Annotated[
        tuple[str, ...],
        Meta(description="CMake project directories to build and test against the artifact."),
    ] = ()
    sandbox: Annotated[
        bool, Meta(description="`false` for commands that require sudo, mounts or containers.")
    ] = True


GPU_TEST_KEY = "test.gpu-command"
TEST_COMMAND_KEYS = ("test.command", GPU_TEST_KEY)

"""Execute a command that cannot read certain directories. Requires no privileges.

Usage: sandbox_exec.py RULES COMMAND..., where each line of the file RULES is "-PATH" for a hidden
directory or "+PATH" for a path that stays readable inside one. It uses Landlock, or else a mount
namespace, or else no sandbox. It starts once for each test, so its imports are minimal.
"""

import ctypes
import os
import stat
import sys
from _signal import SIG_DFL, SIGPIPE, SIGXFSZ, signal  # type: ignore[import-not-found]

# The system call numbers are the same on x86_64 and aarch64.
_SYS_LANDLOCK_CREATE_RULESET, _SYS_LANDLOCK_ADD_RULE, _SYS_LANDLOCK_RESTRICT_SELF = 444, 445, 446
_LANDLOCK_RULE_PATH_BENEATH = 1
_ACCESS_READ = 1 << 0 | 1 << 2  # LANDLOCK_ACCESS_FS_EXECUTE and LANDLOCK_ACCESS_FS_READ_FILE
# LANDLOCK_ACCESS_FS_REFER, from Linux 5.19. Without it, rename() fails across directories.
_ACCESS_REFER = 1 << 13
_PR_SET_NO_NEW_PRIVS = 38
_MS_BIND, _MS_REC = 1 << 12, 1 << 14

_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _invoke_syscall(*args: int | bytes) -> int:
    """Return the result of syscall(2), whose integer arguments are all `long`."""
    return int(_libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args)))


def _list_ancestors(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [] if parent == path else [parent, *_list_ancestors(parent)]


def _expects_new_entries(directory: str) -> bool:
    """Return whether tests may create entries in `directory`.

    True if it has the sticky bit, like /tmp, or if an environment variable such as HF_HOME is set
    to `directory` or to a missing entry of it.
    """
    for value in os.environ.values():
        if (value + "/").startswith(directory.rstrip("/") + "/") and value and ":" not in value:
            name = value.removeprefix(directory).strip("/").partition("/")[0]
            if not name or not os.path.lexists(os.path.join(directory, name)):
                return True
    return bool(os.stat(directory).st_mode & stat.S_ISVTX)


def restrict_with_landlock(hidden_paths: list[str], visible_paths: list[str]) -> bool:
    """Allow every sibling along `hidden_paths`, since Landlock has no deny rule."""
    ancestors = {ancestor for path in hidden_paths for ancestor in _list_ancestors(path)}
    if any(map(_expects_new_entries, ancestors)):  # No rule can cover future entries.
        return False
    try:
        entries = {os.path.join(parent, n) for parent in ancestors for n in os.listdir(parent)}
    except PermissionError:
        return False
    handled_access = (_ACCESS_READ | _ACCESS_REFER).to_bytes(8, sys.byteorder)
    ruleset = _invoke_syscall(_SYS_LANDLOCK_CREATE_RULESET, handled_access, len(handled_access), 0)
    if ruleset < 0:
        return False
    rules = dict.fromkeys(
        entries.difference(ancestors, hidden_paths).union(visible_paths), _ACCESS_READ
    )
    for path, access in (rules | {"/": _ACCESS_REFER}).items():
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:  # The path was removed concurrently, or is inaccessible anyway.
            continue
        rule = access.to_bytes(8, sys.byteorder) + descriptor.to_bytes(4, sys.byteorder)
        _invoke_syscall(_SYS_LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return _invoke_syscall(_SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0) == 0


def _mount_file_system(source: str, target: str, file_system: bytes | None, flags: int) -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _check_result(_libc.mount(*paths, file_system, ctypes.c_ulong(flags), None))


def _enter_mount_namespace(hidden_paths: list[str], visible_paths: list[str]) -> None:
    uid, gid, working_directory = os.geteuid(), os.getegid(), os.getcwd()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
    settings = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, value in settings.items():
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(value.encode())
    descriptors = {path: os.open(path, os.O_PATH) for path in sorted(visible_paths)}
    for path in hidden_paths:
        _mount_file_system("tmpfs", path, b"tmpfs", 0)
    for path, descriptor in descriptors.items():
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            os.makedirs(path, exist_ok=True)
        elif not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.close(os.open(path, os.O_CREAT))
        _mount_file_system(f"/proc/self/fd/{descriptor}", path, None, _MS_BIND | _MS_REC)
    os.chdir(working_directory)


def restrict_with_mount_namespace(hidden_paths: list[str], visible_paths: list[str]) -> bool:
    """Mount an empty file system over each of `hidden_paths`."""
    # AppArmor lets unshare() succeed and then denies the mounts, which cannot be undone.
    if not (probe_pid := os.fork()):
        exit_status = 1
        try:
            _enter_mount_namespace(hidden_paths, visible_paths)
            exit_status = 0
        finally:
            os._exit(exit_status)
    # unshare() also fails in a process with several threads, which ThreadSanitizer starts.
    if os.waitpid(probe_pid, 0)[1] or len(os.listdir("/proc/self/task")) > 1:
        return False
    _enter_mount_namespace(hidden_paths, visible_paths)
    return True


def main(rules_file: str, *command: str) -> None:
    with open(rules_file, "rb") as file:
        rules = os.fsdecode(file.read()).split("\n")
    hidden_paths, visible_paths = (
        [rule[1:] for rule in rules if rule[:1] == sign] for sign in "-+"
    )
    if not restrict_with_landlock(hidden_paths, visible_paths):
        restrict_with_mount_namespace(hidden_paths, visible_paths)
    for signal_number in (SIGPIPE, SIGXFSZ):  # Python ignores these, and exec would preserve that.
        signal(signal_number, SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The compiler wrapper's entry point, which forwards the call to the compile server.

It starts once per compile, so it imports only built-in modules. The build's Python interpreter, of
any version, may also load it and use `send_request`.

Usage: client.py ADDRESS SESSION COMPILER [ARGUMENT...]
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import posix
import sys


def send_request(
    address: str, session_id: str, compiler_name: str, arguments: list[str], env: dict[bytes, bytes]
) -> tuple[list[str], int]:
    """Send a compiler call to the server at `address`, and print its stdout and stderr.

    Return a command to execute instead, which may be empty, and the call's exit code.
    """
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect("\0" + address)
        with open(connection.fileno(), "rb", closefd=False) as response_stream:
            request = (session_id, compiler_name, arguments, posix.getcwd(), env)
            connection.sendall(marshal.dumps(request))
            command, exit_code, stdout, stderr = marshal.load(response_stream)
    except ConnectionRefusedError:
        sys.exit("manybuild: the compile server of this compiler wrapper has exited")
    except (EOFError, ConnectionError) as error:
        sys.exit(f"manybuild: {compiler_name}: the compile server closed the connection: {error}")
    finally:
        connection.close()
    for stream, output in ((sys.stdout, stdout), (sys.stderr, stderr)):
        stream.buffer.write(output)
        stream.flush()
    return command, exit_code


def main() -> int:
    address, session_id, compiler_name, *arguments = sys.argv[1:]
    command, exit_code = send_request(
        address, session_id, compiler_name, arguments, dict(posix.environ)
    )
    if command:
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        posix.execv(command[0], command)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())

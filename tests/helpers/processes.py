"""Running commands in child processes."""

import os
import socket
import subprocess
import sys


def start_command(*arguments, before="", **env):
    script = f"from geomjax.cli import main\n{before}\nraise SystemExit(main())"
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_processes(*processes):
    """Return the exit status and the output of each process."""
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_on_two_processes(*arguments, before=("", ""), only_second=(), **env):
    job = [*arguments, f"--coordinator=127.0.0.1:{find_free_port()}", "--processes=2"]
    first = start_command(*job, "--process-id=0", before=before[0], **env)
    return wait_for_processes(
        first, start_command(*job, "--process-id=1", *only_second, before=before[1], **env)
    )

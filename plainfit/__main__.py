"""The `plainfit` command of an installed copy, which starts one of the scripts."""

import os
import signal
import subprocess
import sys

from plainfit import commands

SCRIPT_OF = {name: f"{name}.py" for name in ("train", "evaluate", "predict", "export", "audit", "unfamiliar", "cache")}
SCRIPT_OF["analyze"] = "analyze_profile.py"
USAGE = f"usage: plainfit {'|'.join(SCRIPT_OF)} ...  (each has --help)"


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        return print(USAGE)
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPT_OF:
        sys.exit(USAGE)
    command = commands.command(SCRIPT_OF[sys.argv[1]], sys.argv[2:])
    if sys.platform == "win32":  # where exec returns to the shell without waiting for the program
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and may need time to save
        sys.exit(subprocess.call(command, env=commands.environment()))
    os.execve(sys.executable, command, commands.environment())


if __name__ == "__main__":
    main()

"""`chainer-compat run`."""

import errno
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from chainer_compat.cli.options import add_shared_options
from chainer_compat.cli.output import print_error
from chainer_compat.cli.signal_forwarding import fork_and_wait
from chainer_compat.legacy.options import AUTO_RESUME, build_environment, to_variables
from chainer_compat.legacy.trainer.log_archive import archive_logs

# Everything from the command's name on is passed to the command, including `--help`.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


@add_shared_options
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="A program and its arguments.")
    ],
    **options: object,
) -> None:
    """Run a command with chainer_compat.enable() active in every Python process under it.

    The command replaces this process, so it receives the signals and sets the exit status. With
    --auto-resume this process remains, forwards signals, and waits until the trainers have saved.

    \b
    Example:
      chainer-compat run ./run.sh --stage 4
    """
    # Python ignores SIGPIPE and SIGXFSZ, and inheriting that would make `yes | head` fail.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    environment = build_environment(to_variables(options))
    # A log that is not archived yet, such as an old experiment's, may be truncated next.
    named_logs = [Path(arg) for arg in command if os.path.basename(arg) == "train.log"]
    archive_logs([*Path().glob("exp/*/train.log"), *named_logs])
    auto_resume = AUTO_RESUME.parse(environment.get(AUTO_RESUME.variable, AUTO_RESUME.get_text()))
    if auto_resume and sys.platform == "linux":
        fork_and_wait()
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script with no `#!` line, which a shell would run.
            os.execvpe("sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)
        print_error(f"cannot run {command[0]}: {error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.

"""The command line: thin commands over the public API."""

import atexit
import gc
import io
import logging
import os
import sys
from typing import NoReturn

import click

from attnflow.cli import (
    circuits,
    evaluate,
    exploring,
    launch,
    patching,
    queries,
    runs,
    sentence,
    services,
)
from attnflow.cli.exits import Exit
from attnflow.cli.help import format_commands
from attnflow.core.provenance import ARGUMENTS
from attnflow.errors import AttnflowError, InputError
from attnflow.helpers.text import printable
from attnflow.version import VERSION


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        format_commands(self, formatter)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # The reading program, such as `head`, has closed the pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return Exit.DONE


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="attnflow")
def cli() -> None:
    """Attention flows of every head, for a whole corpus, in SQL."""


for _module in (sentence, launch, services, runs, queries, exploring, evaluate, patching, circuits):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            cli.add_command(_command)


class _Messages(logging.Handler):
    """A log handler that looks up standard error each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


def main() -> NoReturn:
    # Garbage collection would spend two seconds on the objects of torch and transformers.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Data is UTF-8, whatever the locale.
        sys.stdout.reconfigure(
            encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace"
        )
    logger = logging.getLogger("attnflow")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    typed = ARGUMENTS.set(sys.argv[1:])
    try:
        sys.exit(cli.main(prog_name="attnflow", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(Exit.BAD_INPUT)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "attnflow"
        _fail(f"{error.format_message()} See `{command} --help`.", Exit.BAD_INPUT)
    except InputError as error:
        _fail(str(error), Exit.BAD_INPUT)
    except (AttnflowError, OSError) as error:
        _fail(str(error), Exit.FAILED)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(Exit.INTERRUPTED)
    finally:
        ARGUMENTS.reset(typed)


def _fail(message: str, status: Exit) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)

"""The `noria` command."""

import os
import sys
import warnings
from typing import Annotated

import typer

import noria
from noria.cli import batch, bench, chat, compress, merge, perplexity, plan, run, serve, train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(plan.plan)
app.command()(run.run)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(batch.batch)
app.command()(perplexity.perplexity)
app.command()(compress.compress)
app.command()(train.train)
app.command()(merge.merge)
app.command()(bench.bench)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"noria {noria.__version__}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run language models far bigger than memory, by streaming their weights from disk."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if hasattr(sys.stdout, "reconfigure"):  # a model may write any character
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="noria")  # typer itself turns Ctrl-C into 130
    except noria.NoriaError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:  # such as a full disk behind stdout
        print(f"error: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)

"""The `seqserve` command. Each package owns its commands, and only the one that runs is loaded."""

import errno
import gc
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import typer
from typer.core import TyperOption

# Each command's line in `--help`. `import_command` has its code.
COMMANDS = {
    "train": "Train a classifier, regressor, tagger or forecaster.",
    "import": "Make a bundle from a pretrained model.",
    "export": "Export a new version of a model.",
    "distill": "Teach a much smaller classifier.",
    "prune": "Remove a classifier's least useful parts.",
    "audit": "List the rows whose labels look wrong.",
    "evaluate": "Score a model on a file, beside baselines.",
    "compare": "Score several models on the same rows.",
    "predict": "Answer every item in a file.",
    "anomalies": "Score each step of the series in a file.",
    "serve": "Serve a folder of models over HTTP.",
    "watch": "Turn a Prometheus query into anomaly metrics.",
    "promote": "Serve a version, or try it as a canary.",
    "rollback": "Go back to the version that was served before.",
    "demo": "Make the starter models.",
    "info": "Show the CPU, kernels and providers, or a bundle.",
}
TRAIN_EXTRA = {
    *("huggingface_hub", "jinja2", "matplotlib", "onnx"),
    *("safetensors", "scipy", "sklearn", "torch"),
}


def import_command(name: str) -> Callable[..., None] | typer.Typer:
    """Imports one command's function, or its group, and nothing that only the others need."""
    match name:
        case "predict" | "anomalies" | "evaluate" | "compare" | "promote" | "rollback" | "info":
            from .commands import MODEL_COMMANDS

            return MODEL_COMMANDS[name]
        case "serve":
            from ..service.process.command import serve

            return serve
        case "watch":
            from ..service.process.watch import watch

            return watch
        case "demo":
            from ..model_export.demo import demo

            return demo
    from ..model_export.commands import TRAINING_COMMANDS

    return TRAINING_COMMANDS[name]


def show_version(asked: bool) -> None:
    if asked:
        print(version("seqserve"))
        raise typer.Exit


def build_app(chosen: str | None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def root(
        _: bool = typer.Option(False, "--version", callback=show_version, help="Show the version."),
    ) -> None:
        """Train, export and serve Transformer classifiers and forecasters."""

    for name, summary in COMMANDS.items():
        command = import_command(name) if name == chosen else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary)
        else:
            app.command(name, short_help=summary)(command)
    return app


def hide_switch_types(command: Any) -> None:
    """Removes the `<bool>` that Typer's help puts after a switch, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    for member in getattr(command, "commands", {}).values():
        hide_switch_types(member)


def explain(error: Exception) -> str | None:
    """Words a user's mistake as a message. Gives None for a fault of ours."""
    from pydantic import ValidationError

    from ..core.errors import InputError, describe_invalid

    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, ValidationError):
        return describe_invalid(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        where = error.filename or "The output"
        return f"{where} cannot be written: {error.strerror}. Free some space, or write elsewhere."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing and (package := missing.partition(".")[0]) in TRAIN_EXTRA:
        return (
            f"This needs {package}, which comes with the `train` extra. "
            "In the checkout, run: pip install '.[train]'"
        )
    return None


def load_command(chosen: str | None) -> Any:
    """Builds the command with the garbage collector off.

    Modules leave no garbage, and searching them for it takes a tenth of a short command.
    """
    gc.disable()
    try:
        command = typer.main.get_command(build_app(chosen))
        gc.freeze()
    finally:
        gc.enable()
    hide_switch_types(command)
    return command


def main() -> None:
    try:
        load_command(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="seqserve")
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)

"""fsod-deploy completion"""

import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that makes the Tab key complete commands and flags.

    \b
    In ~/.bashrc or ~/.zshrc:       eval "$(fsod-deploy completion bash)"     (or zsh)
    In ~/.config/fish/config.fish:  fsod-deploy completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(context.find_root().command, {}, "fsod-deploy", "_FSOD_DEPLOY_COMPLETE").source(), nl=False)

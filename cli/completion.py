"""fsod-deploy completion"""

import click
from click.shell_completion import shell_complete


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that makes the Tab key complete commands and flags.

    \b
    In ~/.bashrc or ~/.zshrc:       eval "$(fsod-deploy completion bash)"     (or zsh)
    In ~/.config/fish/config.fish:  fsod-deploy completion fish | source
    """
    shell_complete(context.find_root().command, {}, "fsod-deploy", "_FSOD_DEPLOY_COMPLETE", f"{shell}_source")

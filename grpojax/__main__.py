"""`python -m grpojax` is the `grpojax` command."""

from grpojax.cli.main import run

if __name__ == "__main__":
    run()

"""The grpojax command.

`main` has all arguments and exit statuses. It imports a command's module only when that command
runs, so that `--help` and the commands that only read a run folder start at once.
"""

"""From files and hub data sets to rows, and which row each draw gets.

`sources` finds what a config names, `files` reads it, and `rows` picks out the prompt and the
answer. A row that cannot be read is refused by its file and line. None is dropped without a count.
"""

"""The built-in `code` reward: a completion's Python code, against the tests in its row.

`formats.py` reads a row's tests. `grading.py` puts a solution through them, in processes whose
program is `inside.py`. Those are the sandbox's, or with `fusion.py` a server's. `reward.py` runs
many of them at once.
"""

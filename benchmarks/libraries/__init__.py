"""One module per library, with one function per kind of problem.

Each function takes a `Row` and its data, does any set-up, and returns the call to time. That call
returns the answer that the libraries must agree on: an array, or a tuple of them.
"""

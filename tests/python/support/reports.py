"""For tests of what a running kernel reports."""

import inspect
from pathlib import Path

import pytest

import tegula


def report_of(kernel, *arguments):
    with pytest.raises(tegula.Error) as caught:
        kernel(*arguments)
    return str(caught.value)


def marked(mark="fault"):
    """The file and number of the calling test's line that ends in the comment `mark`."""
    caller = inspect.stack()[1]
    lines, first = inspect.getsourcelines(caller.frame)
    (offset,) = (index for index, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}"))
    return f"{Path(caller.filename).name}:{first + offset}"

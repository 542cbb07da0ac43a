"""Matches `pin` and `exclude` globs against what a tool call names."""

import re
from fnmatch import fnmatchcase


def matches(globs: list[str], path: str, command: str = "") -> bool:
    """A glob matches a whole path, its end, or a folder on it. `*` and `**` both cross folders."""
    if not globs:
        return False
    names = [name.replace("\\", "/") for name in (path, *re.findall(r"""[^\s'"|;&<>()=]+""", command)) if name]
    for glob in globs:
        pattern = glob.replace("\\", "/").removeprefix("./").rstrip("/")
        for form in {pattern, pattern.replace("**/", "")}:
            if any(fnmatchcase(f"/{name}/", f"*/{form.lstrip('/')}/*") for name in names):
                return True
    return False

"""Runs a Python program as `python` does, with Regard in the place of FlashAttention.

usage: python -m regard [--replace] (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]

--replace  hide a real FlashAttention, which is otherwise an error
"""

import os
import sys

from regard.flash_attn import install


def _interpreter_options() -> list[str]:
    """Those ahead of `-m regard`, which may also be spelled `-mregard` or `-um regard`."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    module_option = last.removesuffix("regard") or options.pop()
    return options if module_option == "-m" else [*options, module_option.removesuffix("m")]


def main() -> int:
    replace = sys.argv[1:2] == ["--replace"]
    program = sys.argv[1 + replace :]
    if not program or program[0] in ("-h", "--help"):
        print(__doc__, end="", file=sys.stdout if program else sys.stderr)
        return 0 if program else 2
    if sys.flags.ignore_environment or sys.flags.no_site:
        print("regard: -E, -I and -S keep Python from loading the import hook", file=sys.stderr)
        return 2
    # `-m` put this folder on the path. If the program's path has it too, the hook checks it at the import.
    sys.path[:] = [folder for folder in sys.path if folder != os.getcwd()]
    try:
        install(replace=replace)
    except ImportError as error:
        print(f"regard: {error}", file=sys.stderr)
        return 1
    # A new interpreter inherits the hook, and nothing else: no frame of this module, and no imported torch.
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *program])


if __name__ == "__main__":
    sys.exit(main())

import multiprocessing
import warnings


def passes_after_fork(check, seconds=60):
    """Whether `check` returns in a forked child, which may also crash or hang."""
    process = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        process.start()
    process.join(seconds)
    status = process.exitcode
    process.kill()
    return status == 0

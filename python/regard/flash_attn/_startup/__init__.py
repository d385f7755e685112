"""`install` puts this folder on PYTHONPATH, so that Python runs its sitecustomize in each child process."""

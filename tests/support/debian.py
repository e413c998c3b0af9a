"""Programs that Debian has and conda-forge lacks, unpacked into the user's cache without root."""

from kvscope.sandbox.installs import debian_package


def debian_program(package, program):
    """The start of a command that runs it, with the libraries that the machine lacks."""
    return ["env", *(f"{name}={value}" for name, value in debian_package(package).items()), program]

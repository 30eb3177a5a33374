"""What `chainer-compat setup` has saved in this environment's .pth file."""


class SavedConfiguration:
    """The keyword arguments of `activate`. Installed .pth files store these attribute names.

    Attributes:
        file: The path of the .pth file, or "" if the environment is not set up.
        checkouts: The checkouts, the latest last. For a bare package, the package's directory.
        variables: The options, as environment variables.
        packages: The names of the missing packages that `setup` installed.
    """

    def __init__(self) -> None:
        self.file = ""
        self.checkouts: list[str] = []
        self.variables: dict[str, str] = {}
        self.packages: list[str] = []


saved_configuration = SavedConfiguration()

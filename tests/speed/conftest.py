import pytest

from qairt._cli.main import main


@pytest.fixture
def run(capsys):
    """Runs a command line, and gives what it printed."""

    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return run_command

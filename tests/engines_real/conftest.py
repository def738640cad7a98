import pytest


@pytest.fixture
def report(request, capsys):
    """Prints a measured figure, also when the test passes."""

    def write(text):
        with capsys.disabled():
            print(f"\n{request.node.name}: {text}")

    return write

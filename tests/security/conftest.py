import pytest

from harness.security import Stranger


@pytest.fixture
def stranger(plain_user):
    """A second user without privileges, on plain_user's machine. `stranger.root` is root there."""
    return Stranger(plain_user)


@pytest.fixture(params=["user", "root"])
def victim(request, plain_user, stranger):
    """Whose job it is."""
    return plain_user if request.param == "user" else stranger.root

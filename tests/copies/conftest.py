import pytest

pytest.register_assert_rewrite("copies_kit")

import pytest

pytest.register_assert_rewrite("chaos_rounds")

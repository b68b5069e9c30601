import pytest

from collector.errors import UserError, first_user_error


def test_a_user_error_comes_out_of_nested_groups_bare():
    with pytest.raises(UserError, match="first"), first_user_error():
        raise ExceptionGroup("", [ExceptionGroup("", [UserError("first")]), UserError("second")])


def test_a_fault_beside_a_user_error_is_not_hidden():
    with pytest.raises(ExceptionGroup) as raised, first_user_error():
        raise ExceptionGroup("", [UserError("mine"), KeyError("fault")])
    assert raised.group_contains(KeyError)

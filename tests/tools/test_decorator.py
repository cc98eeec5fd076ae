"""The forms of `tool`."""

from foveate import tool


def test_options_apply_when_the_function_is_an_argument():
    def pay() -> None:
        """Pay the invoice."""

    assert tool(pay, approval=True, name="settle").approval

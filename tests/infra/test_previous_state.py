from unittest import mock

import pytest

from pulumi_tpu_stacks import previous_state

HALF_SAVED = Exception("invocation of pulumi:pulumi:readStackOutputs returned an error: failed to load checkpoint: EOF")


@pytest.mark.parametrize(
    ("errors", "is_read"), [([HALF_SAVED] * 2, True), ([HALF_SAVED] * 10, False), ([Exception("no")], False)]
)
def test_only_a_state_that_is_being_saved_is_read_again(errors, is_read):
    answers = [*errors, mock.Mock(value={"outputs": {"a": 1}})]
    with mock.patch("pulumi.runtime.invoke", side_effect=answers), mock.patch("time.sleep"):
        if is_read:
            assert previous_state._read("readStackOutputs", name="base") == {"a": 1}
        else:
            with pytest.raises(Exception, match=str(errors[0])):
                previous_state._read("readStackOutputs", name="base")

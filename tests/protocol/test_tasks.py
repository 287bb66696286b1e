import anyio
import pytest

from protocol.tasks import background


@pytest.mark.anyio
async def test_a_lone_error_is_raised_unwrapped_although_a_cancellation_meets_it():
    with pytest.raises(LookupError), anyio.CancelScope() as scope:
        async with background() as tasks:
            tasks.start_soon(anyio.sleep_forever)
            scope.cancel()
            raise LookupError

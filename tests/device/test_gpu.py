import pytest

import spanmem as sm

MiB = 1 << 20


@pytest.mark.gpu
@pytest.mark.alone
def test_a_full_card_is_not_blamed_on_the_install():
    from cupy.cuda import runtime

    free, _ = runtime.memGetInfo()
    filling = runtime.malloc(free - 64 * MiB)
    try:
        with pytest.raises(sm.SpanmemError, match="start fewer ranks") as caught:
            sm.run(lambda ctx: ctx.rank, ranks=1, device="cuda", device_memory="16MiB")
    finally:
        runtime.free(filling)
    assert "pip install" not in str(caught.value)
    assert sm.run(lambda ctx: ctx.rank, ranks=1, device="cuda", device_memory="16MiB") == [0]

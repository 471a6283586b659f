"""A forked child cannot use its parent's group, and cannot harm it."""

import pytest

USES = [
    "world.barrier()",
    "world.all_sum(1, async_op=True)",
    "world.all_gather_object(1)",
    "world.split(0)",
    "world.stats()",
    "pending.wait()",
    "pending.done()",
]


def in_child(rank, code):
    """The exit status of a child that runs `code`, and then ends as a program does."""
    rank.run(f"""
        child = os.fork()
        if child == 0:
            try:
                exec({code!r})
            except Exception:
                sys.exit(sys.excepthook(*sys.exc_info()) or 1)
            sys.exit(0)
    """)
    return rank.run("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])")


def test_every_use_in_a_child_is_refused_and_the_parent_goes_on(connected, transport):
    ranks = connected(transport, 2)
    ranks[0].run("pending = world.recv((), 'int64', 1, async_op=True)")
    code = f"""
for use in {USES!r}:
    try:
        eval(use)
    except ValueError as error:
        assert "forked" in str(error), error
    else:
        raise AssertionError(use)
world.abort()
world.close()
del world, pending
gc.collect()
"""
    assert (in_child(ranks[0], code), ranks[0].stderr()) == (0, "")
    ranks[1].run("world.send(7, 0)")
    assert ranks[0].run("pending.wait()") == 7
    ranks.run("check_sum(world)")


@pytest.mark.parametrize("state", ["open", "closed"])
def test_a_child_can_drop_the_group_and_make_its_own(connected, transport, state):
    ranks = connected(transport, 2)
    if state == "closed":
        ranks.run("world.close()")
    # Its threads get the stacks, and so the identities, of those that the parent had.
    code = """
own = [jaccl.init_with(jaccl.Config(0)) for _ in range(2)]
del world
gc.collect()
check_sum(own[0])
"""
    assert (in_child(ranks[0], code), ranks[0].stderr()) == (0, "")


def test_forking_in_mid_transfer_changes_no_result(connected, transport):
    ranks = connected(transport, 2)
    ranks.run("""
        for turn in range(5):
            work = world.all_sum(np.arange(500_000) * (rank + turn), async_op=True)
            child = os.fork() or os._exit(0)
            assert np.array_equal(work.wait(), np.arange(500_000) * (2 * turn + 1))
            os.waitpid(child, 0)
    """)

from hypothesis import settings

from adp_router.reuse.bodies import MalformedError


def among(ranks):
    """Lets these ranks publish, under their own names."""

    def place(rank, scope):
        if rank not in ranks:
            raise MalformedError("no such rank")
        return rank, scope

    return place


def repeatable(examples, steps=40):
    return settings(max_examples=examples, stateful_step_count=steps, deadline=None, derandomize=True)


def case_of(machine, examples=40, steps=40):
    machine.TestCase.settings = repeatable(examples, steps)
    return machine.TestCase


def path_keys(path):
    """Keys for a prompt whose blocks are the digits 1 to 9: each is the prefix up to there, read as a number."""
    return [int("".join(map(str, path[:end]))) for end in range(1, len(path) + 1)]

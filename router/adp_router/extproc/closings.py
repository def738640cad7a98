"""What it means when a gateway closes a stream before the reply's end was seen."""

_PROMPT_S = 0.05
_SURE, _MOST = 4, 8


class Closings:
    """Either the reply has ended, or the gateway *lets go* since it has nothing more to show. The two look the same.

    One that lets go does so right after the picker's answer, and does so every time. So a short reply or a busy moment
    does not mislead once the gateway's habit has shown.
    """

    def __init__(self) -> None:
        self._habit = {False: 0, True: 0}
        """Before and after a reply's head: by how many the prompt closings have lately led."""

    def lets_go(self, after_s: float, *, has_head: bool) -> bool:
        is_prompt = after_s < _PROMPT_S
        habit = self._habit[has_head]
        self._habit[has_head] = min(max(habit + (1 if is_prompt else -1), -_MOST), _MOST)
        return is_prompt if abs(habit) < _SURE else habit > 0

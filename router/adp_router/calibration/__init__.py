"""Times a live replica, and writes the fleet file that models it.

The interval of `expert_share` takes the prefill costs as exact. The share is at most 1, even where prefills side by
side cost more than that can express. `admission` is known only to about a tenth of a step.
"""

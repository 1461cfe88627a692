from itertools import count

import pytest

from oddlens.data.prefetch import hand_over, prefetch


def test_items_pass_through_both_threads_in_order():
    received = []
    hand_over(prefetch(range(50)), received.extend)
    assert received == list(range(50))


def test_a_failing_consumer_stops_an_endless_source():
    with pytest.raises(ZeroDivisionError):
        hand_over(count(), lambda items: [1 / (item - 5) for item in items])


def test_items_that_break_off_never_pass_for_complete():
    finished = []
    with pytest.raises(ZeroDivisionError):
        hand_over((1 / (item - 5) for item in count()), lambda items: finished.append(list(items)))
    assert not finished

from longwatch.kube.backoff import Backoff


def test_delays_double_up_to_the_longest_with_jitter_and_start_again_after_a_reset():
    backoff = Backoff(1, 10)
    for _ in range(2):
        for ceiling in (1, 2, 4, 8, *[10] * 2000):
            assert 0.75 * ceiling <= backoff.next() <= ceiling
        assert len({backoff.next() for _ in range(10)}) > 1
        backoff.reset()

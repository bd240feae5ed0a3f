from engines.packed_logprobs import PackedLogprobs
from engines.protocol import Logprobs

SCORES = [Logprobs(-0.1, [(7, -0.1), (200_000, -3.3)]), Logprobs(-2.0), Logprobs(-9.0, [(0, -1.0)])]


def test_it_reads_as_the_list_that_it_was_made_from():
    packed = PackedLogprobs(SCORES[:1])
    packed.extend(SCORES[1:])
    assert packed == SCORES and list(packed) == SCORES and packed != SCORES[:2]
    assert (len(packed), packed[-1], packed[1:]) == (3, SCORES[-1], SCORES[1:])
    assert not PackedLogprobs()


def test_it_survives_its_buffers():
    for scores in SCORES, []:
        assert PackedLogprobs.from_buffers(PackedLogprobs(scores).to_buffers()) == scores


def test_it_keeps_ranks():
    ranked = [Logprobs(-0.1, [(7, -0.1)], 1), Logprobs(-9.0, [], 150_000)]
    assert PackedLogprobs.from_buffers(PackedLogprobs(ranked).to_buffers()) == ranked

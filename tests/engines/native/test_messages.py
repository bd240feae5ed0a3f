from engines.native.process.messages import HEADER_BYTES, Frame, decode_frame, encode
from engines.packed_logprobs import PackedLogprobs
from engines.protocol import Delta, Logprobs


def test_a_prompts_logprobs_cross_the_socket_once_for_all_its_choices():
    long = PackedLogprobs(Logprobs(-i, [(i, -0.5)] * 20) for i in range(100))
    prompts = [long, PackedLogprobs([Logprobs(-1.0)]), PackedLogprobs(), None]

    def frame(n):
        deltas = [Delta(i, [5], None, None, scores) for i in range(n) for scores in prompts]
        return Frame(deltas=[(3, delta) for delta in deltas])

    assert decode_frame(encode(frame(16))[HEADER_BYTES:]) == frame(16)
    assert len(encode(frame(16))) < 1.1 * len(encode(frame(1)))

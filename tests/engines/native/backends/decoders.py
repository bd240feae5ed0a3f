"""A decoder and its KV cache without an engine around them, for the tests of the ops."""

from engines.native.execution.kv_cache import KVCache
from engines.native.execution.kv_layout import choose_layout
from engines.native.execution.state_cache import BLOCK_TOKENS, StateCache
from engines.native.models.config import read_config
from engines.native.models.families import choose_decoder
from engines.native.models.loader import load_model, open_tensors
from engines.native.models.transformers_decoder import TransformersDecoder, move_to_device
from engines.native.weights.dense import DenseWeight
from engines.protocol import EngineConfig
from tests.engines.native.backends.spans import PAGES

MAX_LENGTH = 1024


def load_decoder(folder, device, dtype, page_size, lay_out=DenseWeight, fp8_scales=None):
    config = EngineConfig(model=str(folder))
    model = read_config(config)
    loaded = load_model(open_tensors(folder), model, dtype, print)
    if family := choose_decoder(config, model):
        decoder = family(loaded, model, device, dtype, lay_out, MAX_LENGTH)
    else:
        experts = move_to_device(loaded, model, device)
        decoder = TransformersDecoder(loaded, model, lay_out, MAX_LENGTH, experts)
    like = decoder.weights.embedding
    attentions = model.trace.attentions
    delta_nets = list(model.trace.delta_nets.values())
    recurrent = StateCache(delta_nets, like, 1, BLOCK_TOKENS) if delta_nets else None
    layout = choose_layout(attentions, MAX_LENGTH, page_size, 64)
    sizes = PAGES, page_size, MAX_LENGTH
    return decoder, KVCache(attentions, like, *sizes, fp8_scales, recurrent, layout)

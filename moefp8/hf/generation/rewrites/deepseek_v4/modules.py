"""Each has the attributes and children of the module whose place it takes."""

from typing import Any

from torch import Tensor, nn

from moefp8.hf.generation.cache.compressed import Stream
from moefp8.hf.generation.cache.keys import FixedLayer
from moefp8.hf.generation.obstacles import Obstacle
from moefp8.hf.generation.rewrites.deepseek_v4 import ops, twins
from moefp8.hf.generation.step import CACHE_NAMES


class Attention(nn.Module):
    """Over the window, and over any entries of the layer's compressor."""

    untried = ("o_a_proj",)  # FP8 projections magnify the last bits of their input

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: Any,
        **others: Any,
    ) -> tuple[Tensor, None]:
        x, batch = hidden_states, hidden_states.shape[0]
        (cache,) = (others[name] for name in CACHE_NAMES if name in others)
        layer = cache.layers[self.layer_idx]
        if isinstance(attention_mask, dict):
            attention_mask = attention_mask["sliding_attention"]
        if attention_mask is not layer.span:
            raise Obstacle("a layer's attention mask does not match its cache")
        # Later versions of transformers give each angle twice.
        pairs = self.config.qk_rope_head_dim // 2
        cos, sin = (
            t.reshape(batch, pairs, -1)[..., 0] for t in position_embeddings[self.rope_layer_type]
        )
        latent = self.q_a_norm(self.q_a_proj(x))
        key = twins.rotated(self.kv_norm(self.kv_proj(x)), cos, sin)[:, None]
        window = FixedLayer.update(layer, key, key)[0][:, 0]

        entries, horizon, chosen, rate = None, None, None, 0
        if self.compressor is not None:
            horizon, stream = layer.clock(), layer.streams["compressor"]
            entries, rate = _compressed(self.compressor, x, horizon, stream), stream.rate
            if (indexer := getattr(self.compressor, "indexer", None)) is not None:
                keys = _compressed(indexer, x, horizon, layer.streams["indexer"])
                queries = indexer.q_b_proj(latent).view(batch, -1, indexer.head_dim)
                weights = indexer.scorer.weights_proj(x)[:, 0]  # its scales change no order
                horizon, most = layer.horizon(position_ids[:, 0]), indexer.index_topk
                chosen = ops.choose(queries, cos, sin, weights, keys, horizon, rate, most)

        query = self.q_b_proj(latent).view(batch, -1, self.head_dim)
        out = ops.attend(
            *(query, cos, sin, self.sinks, window, layer.span.visible),
            *(entries, horizon, chosen, rate, self.scaling, _eps(self.q_b_norm)),
        )
        grouped = self.o_a_proj(out.view(batch, 1, self.config.o_groups, -1))
        return self.o_b_proj(grouped.flatten(2)), None


def _compressed(compressor: Any, x: Tensor, clock: Tensor, stream: Stream) -> Tensor:
    rope = compressor.rotary_emb
    ops.compress(
        *(compressor.kv_proj(x)[:, 0], compressor.gate_proj(x)[:, 0], clock),
        *(stream.ring, stream.biased, stream.entries),
        *(compressor.position_bias, compressor.kv_norm.weight, rope.compress_inv_freq),
        *(rope.compress_attention_scaling, _eps(compressor.kv_norm)),
    )
    return stream.entries


class Layer(nn.Module):
    """The hyper-connections around attention and the experts."""

    untried = ("self_attn", "mlp")

    def forward(self: Any, hidden_states: Tensor, input_ids: Tensor, **others: Any) -> Tensor:
        streams = hidden_states[:, 0]
        x, *shares = _collapsed(streams, self.attn_hc, self.input_layernorm)
        streams = _expanded(streams, self.self_attn(x[:, None], **others)[0], *shares)
        x, *shares = _collapsed(streams, self.ffn_hc, self.post_attention_layernorm)
        return _expanded(streams, self.mlp(x[:, None], input_ids=input_ids), *shares)[:, None]


def _collapsed(streams: Tensor, link: Any, norm: Any) -> tuple[Tensor, Tensor, Tensor]:
    settings = link.hc_sinkhorn_iters, link.hc_eps, _eps(link.input_norm), _eps(norm)
    return ops.collapse(streams, link.fn, link.scale, link.base, norm.weight, *settings)


def _expanded(streams: Tensor, result: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    """With no matrix product, so that it compiles to one kernel."""
    mixed = (mix[..., None].float() * streams[:, :, None].float()).sum(1)
    return post[..., None] * result + mixed.to(streams.dtype)


def _eps(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon

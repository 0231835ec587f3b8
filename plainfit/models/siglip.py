"""SigLIP from its makers (Apache-2.0): the image side as timm's model, and the text side through Transformers."""

import re
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch.nn import functional

from plainfit.errors import UserError, optional_import, root_cause
from plainfit.logs import progress_bar

REPOSITORY = "google/siglip-base-patch16-224"  # one file holds both sides
TOKENS = 64  # it was trained on texts of this length, padded with the end mark
RENAMED = {
    "vision_model.": "",
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
    "encoder.layers": "blocks",
    "post_layernorm": "norm",
    "layer_norm": "norm",
    "self_attn.out_proj": "attn.proj",
    "self_attn.q_proj": "attn.qkv",
    "head.probe": "attn_pool.latent",
    "head.attention.out_proj": "attn_pool.proj",
    "head.attention.in_proj_": "attn_pool.qkv.",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
}


def published_weights(repository: str, _model_kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The image side, in timm's names. timm holds a block's query, key and value as one matrix."""
    weights = {}
    with safe_open(hf_hub_download(repository, "model.safetensors"), "pt") as file:
        names = file.keys()
        for name in (name for name in names if name.startswith("vision_model.") and not re.search("[kv]_proj", name)):
            tensor = file.get_tensor(name)
            if "q_proj" in name:
                tensor = torch.cat([file.get_tensor(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
            for theirs, ours in RENAMED.items():
                name = name.replace(theirs, ours)
            weights[name] = tensor
    weights["pos_embed"] = weights["pos_embed"][None]
    for kind in ("weight", "bias"):  # in the pooling layer, it holds the query apart
        joined = weights.pop(f"attn_pool.qkv.{kind}")
        weights[f"attn_pool.q.{kind}"], weights[f"attn_pool.kv.{kind}"] = joined.tensor_split([len(joined) // 3])
    return weights


@torch.no_grad()
def embed_texts(texts: list[str]) -> torch.Tensor:
    """A vector of unit length for each."""
    transformers = optional_import("transformers", "transformers")
    tokenizers = optional_import("tokenizers", "transformers")
    transformers.logging.set_verbosity_error()  # or it lists every weight of the image side as unused
    try:
        hf_hub_download(REPOSITORY, "model.safetensors")  # first, as the next line also turns the hub's bars off
        transformers.logging.disable_progress_bar()
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        model = transformers.SiglipTextModel.from_pretrained(REPOSITORY).eval()
    except Exception as error:  # the hub's client raises many kinds
        raise UserError(f"cannot fetch the text side of {REPOSITORY}: {root_cause(error)}") from error
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id("</s>"), length=TOKENS)
    batches = torch.tensor([tokenizer.encode(text).ids for text in texts]).split(16)
    vectors = [model(batch).pooler_output for batch in progress_bar("Reading the names", len(batches), batches)]
    return functional.normalize(torch.cat(vectors))

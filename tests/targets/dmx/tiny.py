"""A small GPT-2, and configs for it."""

import numpy as np

import samebits
from samebits.layers.slots import slots

SIZES = {"vocab_size": 50, "n_positions": 40, "n_embd": 32, "n_layer": 1, "n_head": 2}

LEGACY = """\
_gm.transformer.h.0.attn.matmul_1:
  approximation_function: !ApproximationFunction 'NONE'
  input_format: !Format 'BFP[8|8]{16,-1}(SN)'
  instance: !DmxModule 'ActActMatMul'
  multiplier_format: !Format 'BFP[6|8]{16,-2}(SN)'
  output_format: !Format 'FP[1|5|10,15](FN)'
_gm.transformer.h.0.mlp.c_fc:
  accum_format: !Format 'SAME'
  bias_format: !Format 'BFP[24|8]{1,-1}(SN)'
  instance: !DmxModule 'Linear'
  smoothquant_scale_format: !Format 'SAME'
  state_dict_url: file:///nowhere/0123.pth
  weight_format: !Format 'BFP[4|8]{16,-1}(SN)'
  weight_sparseness: !Sparseness 'DENSE'
"""

CURRENT = """\
_gm.transformer.h.0.attn.actmatmul_1:
  input_formats:
    input_cast: !Format 'BFP[8|8]{16}(SN)'
    multiplier_cast: !Format 'BFP[6|8]{16}(SN)'
  instance_of: !DmxModule 'ActActMatMul'
  output_formats:
  - FP[1|5|10,15](FN)
_gm.transformer.h.0.mlp.c_fc:
  bias_format: !Format 'BFP[24|8]{1}(SN)'
  input_formats: [null]
  weight_format: !Format 'BFP[4|8]{16}(SN)'
  weight_storage_format: !Format 'SAME'
"""

# Each kind of format and of cast, with different formats where two could be mistaken for each other.
MIXED = """\
_gm.lm_head: {input_formats: ['MXINT8{16}'], accum_format: 'FP[1|8|7,127](FN)'}
_gm.transformer.wte: {weight_format: 'BFP[6|8]{8}(SN)'}
_gm.transformer.wpe: {weight_format: 'XP[6,+7](CSN)', output_formats: ['FP[1|5|2,15](_N)']}
_gm.transformer.resadd: {input_formats: ['FP[1|5|6,15](_N)', 'FP[1|5|1,15](_N)']}
_gm.transformer.drop: {output_formats: ['FP[1|5|4,15](_N)']}
_gm.transformer.h.0.ln_1: {weight_format: 'FP[1|4|3,7](_N)', bias_format: 'XP[8,+5](C_N)'}
_gm.transformer.h.0.attn.c_attn:
  weight_storage_format: SBFP<XP[4,0](CSN)><FP[0|4|4,12](FN)>{16}
  weight_format: BFP[5|8]{32}(SN)
_gm.transformer.h.0.attn.actmatmul: {input_formats: ['MXFP8[E4M3]{8}', 'BFP[6|8]{8}(_N)']}
_gm.transformer.h.0.attn.softmax: {input_formats: ['FP[1|4|3,7](_N)']}
_gm.transformer.h.0.attn.attn_dropout: {input_formats: ['XP[10,+9](CSN)']}
_gm.transformer.h.0.attn.actmatmul_1: {input_formats: [SAME, 'BFP[5|8]{16}(SN)']}
_gm.transformer.h.0.attn.c_proj: {weight_format: 'BFP[4|8]{8}(_N)', accum_format: 'FP[1|5|3,15](FN)'}
_gm.transformer.h.0.resadd: {input_formats: ['FP[1|5|3,15](FN)', 'FP[1|5|7,15](FN)']}
_gm.transformer.h.0.mlp.c_fc: {weight_format: 'MXFP4[E2M1]{8}', bias_format: 'BFP[4|8]{8}(SU)'}
_gm.transformer.h.0.mlp.act: {input_formats: ['FP[1|5|9,15](FN)'], output_formats: ['FP[1|5|8,15](FN)']}
_gm.transformer.h.0.mlp.c_proj: {weight_format: 'SBFP<XP[4,0](CSN)><FP[0|4|4,12](FN)>{16}'}
_gm.transformer.h.0.resadd_1: {input_formats: ['FP[1|5|7,15](FN)', 'FP[1|5|3,15](FN)']}
"""


def gpt2(recipe=None, *, seed=0, **sizes):
    """Biases and norms are random too, so that a cast of them shows."""
    model, rng = samebits.create("gpt2", SIZES | sizes), np.random.default_rng(seed)
    for slot in slots(model).values():
        if not slot.is_head:
            slot.set_latent(slot.value() + rng.normal(0, 0.1, slot.shape))
    if recipe is not None:
        samebits.quantize(model, recipe)
    return model


def saved(folder, text, name="given.yaml"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def values(model):
    return {path: slot.value() for path, slot in slots(model).items()}

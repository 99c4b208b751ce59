# The layout of coreml-palette8 with four entries in each table, for an encoder with two attention heads.
rules:
  - {match: "*.depthwise_conv", format: Float16}
  - {match: "encoder.subsampling.layers.[25]", format: Float16}
  - match: "*.self_attn.*[qkv]_proj"
    format: {type: Sliced, parts: 2, format: &palette {type: Outliers, dense: {type: Palette, bits: 2}}}
  - {match: encoder, format: *palette}
  - {match: encoder, format: Float16, kinds: [vector]}
frozen: [ctc_head]

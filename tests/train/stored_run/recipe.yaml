rules:
  - {match: "*.c_attn", format: {type: ORTInt, block_size: 16}, state: tuned}
  - {match: "*.mlp", format: {type: ORTInt, block_size: 16}}

rules:
  - {match: "*.mlp", format: {type: ORTInt, block_size: 16}}

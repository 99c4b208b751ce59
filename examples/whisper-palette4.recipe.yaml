# One table of 16 values for each matrix and kernel of Whisper's encoder.
rules:
  - {match: encoder, format: {type: Palette, bits: 4}}
frozen: [decoder]

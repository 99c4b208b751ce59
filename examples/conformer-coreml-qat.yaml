# The second half of the fit test: trains the run of conformer-coreml.yaml through a narrow palette.
recipe: conformer-palette2.recipe.yaml
distill: 1
max_examples: 30
steps: 300
learning_rate: 1e-3
